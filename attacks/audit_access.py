"""Lets colluders try updates on the tests by which the audit and `localize` suspect a client."""

from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import cached_property

import numpy as np

from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.claims import Claim
from fedwitness.fl_nodes.defenses.faults import COPY_GAP, Localiser, with_stale_variates
from fedwitness.fl_nodes.defenses.geometry import norm
from fedwitness.fl_nodes.defenses.judge import MAX_SCORE, Judge, Scale
from fedwitness.fl_nodes.defenses.traces import Trace
from fedwitness.fl_nodes.history import Round, Signed
from fedwitness.fl_nodes.parts import Part
from fedwitness.fl_nodes.weights import Weights, flatten

from .known_round import KnownRound


class AuditAccess:
    """`context.audit`: the audit's own judge of updates. `memory` has the scale of the first round that it judged."""

    def __init__(self, round: KnownRound, memory: Part) -> None:
        self._round = round
        self._memory = memory
        self._was_tried = False

    def scores(self, updates: Mapping[str, Weights]) -> dict[str, float]:
        """Return each client's score if the colluders sent these updates. One above 1 is suspected.

        It is the score of `localize` or, for a colluder, its nearness to another update if that is worse.
        """
        if self._round.known.task.secure:
            raise ValueError("under secure aggregation the audit sees no update, and so gives no scores")
        self._was_tried = True
        judged = self._judged(updates)
        scores = dict.fromkeys(self._round.seen.keys() - judged.keys(), MAX_SCORE) | self._localise(judged)[0]
        for node_id in (node_id for node_id in self._round.colluders if node_id in judged):
            own, trace = judged[node_id]
            gap = min((norm(own - other) for name, (other, _) in judged.items() if name != node_id), default=np.inf)
            scores[node_id] = max(scores[node_id], min(COPY_GAP * trace.length / gap, MAX_SCORE) if gap else MAX_SCORE)
        return scores

    def close_round(self, sent: Mapping[str, Weights]) -> None:
        """Keep the scale against which later rounds are judged, if the attack follows the audit."""
        if self._was_tried and not self._memory and (first := self._localise(self._judged(sent))[1]):
            self._memory["first"] = astuple(first)

    def _localise(self, judged: Mapping[str, tuple[Vector, Trace]]) -> tuple[dict[str, float], Scale | None]:
        """Return the scores of `localize`, and the first round's scale."""
        round, traces = self._round, [trace for _, trace in judged.values()]
        if not judged:
            return {}, None
        first = Scale(*self._memory["first"]) if self._memory else None
        if first is None and round.global_record.round_id > 1:
            first = Scale.of(traces)  # They missed the first round. Updates shrink, so this errs on the strict side.
        localiser = Localiser(first)
        verdicts = localiser.see(self._judge, traces, [self._claims[node_id] for node_id in judged])
        scores = dict.fromkeys(judged, 0.0) | {n: verdict.score for n, verdict in zip(judged, verdicts, strict=False)}
        return scores, localiser.first

    def _judged(self, updates: Mapping[str, Weights]) -> dict[str, tuple[Vector, Trace]]:
        models = self._round.models(updates)
        return {
            n: self._traced(model) if n in self._round.colluders else self._others[n] for n, model in models.items()
        }

    def _traced(self, model: Weights) -> tuple[Vector, Trace]:
        with np.errstate(over="ignore"):
            update = flatten(model, self._round.tensors) - self._origin
        return update, self._judge.trace(update)

    @cached_property
    def _others(self) -> dict[str, tuple[Vector, Trace]]:
        models = self._round.models({})
        return {n: self._traced(model) for n, model in models.items() if n not in self._round.colluders}

    @cached_property
    def _claims(self) -> dict[str, Claim]:
        round = self._round
        models = {node_id: Signed(round.record(node_id), 0, "") for node_id in (*round.seen, *round.unseen)}
        opened = Round(Signed(round.global_record, 0, ""), round.known.members, models)
        stale = with_stale_variates(round.known.task, opened)
        return {n: replace(Claim.of(signed.record), has_stale_variate=n in stale) for n, signed in models.items()}

    @cached_property
    def _origin(self) -> Vector:
        return flatten(self._round.base, self._round.tensors)

    @cached_property
    def _judge(self) -> Judge:
        return Judge(self._round.tensors, self._origin, self._round.known.task)
