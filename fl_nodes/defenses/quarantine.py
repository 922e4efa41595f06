"""Leaves the clients that localisation accuses out of the aggregate."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import MAX_ROUNDS

from .base import Defense, RuleContext, Updates, Vector, require
from .claims import Claim
from .faults import Localiser
from .geometry import clip_rows, norms
from .judge import LEAST_CLIENTS, Judge, Scale
from .traces import Trace, Tracer, median_and_deviation

# No client has this name, so it can share the state with theirs.
_FIRST = "the first round"


@dataclass(frozen=True)
class Quarantine(Defense):
    """Leaves out the clients whose updates `fedwitness localize` would accuse, in that round and the next `rounds`.

    A claimed sample count may excuse a long update, but buys it no pull: that update is shortened.
    """

    robust = remembers = needs_single_updates = True
    rounds: Annotated[int, Field(ge=0, le=MAX_ROUNDS)] = 2
    filters = True

    def check(self, clients: int) -> None:
        require(clients >= LEAST_CLIENTS, f"{LEAST_CLIENTS} clients", clients)

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        # Stored runs in other dtypes were judged without this allowance, and must replay as they ran.
        is_bfloat16 = any(tensor.dtype == "bfloat16" for tensor in context.tensors)
        judge = Judge(context.tensors, context.global_model, context.task, allows_for_rounding=is_bfloat16)
        traces = list(map(judge.trace, updates))
        if context.rules_version == 1:
            scores = _scores_of_version_1(judge.trace, traces, context.samples)
        else:
            localiser = Localiser(Scale(*context.state[_FIRST]) if _FIRST in context.state else None)
            claims = [Claim.of(record) for record in context.records] or list(map(Claim, context.samples))
            scores = np.array([verdict.score for verdict in localiser.see(judge, traces, claims)])
            assert localiser.first
            context.state[_FIRST] = astuple(localiser.first)
            clip_rows(updates, norms(updates), localiser.longest)
        context.decides_between(scores, 1.0)
        accused = (client for client, score in zip(context.node_ids, scores, strict=True) if score > 1)
        context.state.update(dict.fromkeys(accused, context.round_id + self.rounds))
        context.reject([context.state.get(client, 0) >= context.round_id for client in context.node_ids])
        return updates


def _scores_of_version_1(tracer: Tracer, traces: Sequence[Trace], samples: Sequence[int]) -> Vector:
    """Score the updates as version 1 of the rules did. This arithmetic must never change."""
    lengths = np.log(np.clip([trace.length for trace in traces], 1e-300, 1e300))
    usual, deviation = median_and_deviation(lengths)
    sizes = np.log(np.maximum(samples, 1.0))
    lengths, sizes = lengths - usual, sizes - np.median(sizes)
    allowed = np.where(sizes != 0, math.log(4), np.clip(5 * deviation, math.log(1.8), math.log(4)))
    scores: Vector = np.maximum(
        (lengths - np.maximum(sizes, 0)) / allowed, (np.minimum(sizes, 0) - lengths) / math.log(10)
    )
    separations = {row: trace.separation for row, trace in enumerate(traces) if trace.separation is not None}
    if len(separations) >= LEAST_CLIENTS and (tracer.outputs - 1) * tracer.inputs >= 64:
        usual, deviation = median_and_deviation(list(separations.values()))
        bound = min(0.35, 4 * math.hypot(deviation, 0.02, 0.25 / len(separations)))
        for row, separation in separations.items():
            scores[row] = max(scores[row], (usual - separation) / bound)
    return scores
