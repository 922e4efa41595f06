"""Finds a round's faulty updates. It needs no data, and need not be told how many there are.

`fedwitness localize`, the audit and `quarantine` all run this, so they accuse the same clients.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedwitness.chaincode.records import LocalModel, Task, in_node_order

from ..history import Round
from ..model_file import ModelFile
from .base import Vector
from .claims import Claim, median_claim
from .judge import LEAST_CLIENTS, LONGEST, Judge, Scale, Verdict
from .traces import Trace

# Two updates that differ by no more than this share of their length count as copies.
COPY_GAP = 0.02
STALE_VARIATES = (
    "Under scaffold, an update's direction is judged only if the round before included its client and most of the "
    "others. Any other update is found only if it is long or empty."
)


class Localiser:
    """Judges a history's rounds against its `first`. It must be given them in order until that is known."""

    def __init__(self, first: Scale | None = None) -> None:
        self.first = first
        #: The length to which an update of the last round can be cut without touching an ordinary one.
        self.longest = math.inf
        self._missed_loss: float | None = None

    def judge_round(
        self,
        task: Task,
        round: Round,
        origin: Vector | None,
        load: Callable[[LocalModel], ModelFile | None],
        on_update: Callable[[LocalModel, Vector], None] = lambda record, update: None,
    ) -> dict[str, Verdict]:
        """Return a verdict on each client whose model loads, or on none if fewer than `LEAST_CLIENTS` do.

        `origin` is the round's global model as a vector, or None if it is gone. `load` returns None for a model that
        is missing or unusable. Models are read one at a time, and `on_update` is called with each update.
        """
        tensors, published, traces = task.model.tensors, round.local_records(in_node_order(round.models)), {}
        if origin is not None:
            judge = Judge(tensors, origin, task)
            with np.errstate(all="ignore"):
                for record in published:
                    if model := load(record):
                        update = model.vector()
                        update -= origin
                        on_update(record, update)
                        traces[record.node_id] = judge.trace_with_buffers(update, model.buffers())
                        del update  # Before the next is read.
        stale = with_stale_variates(task, round)
        claims = [replace(Claim.of(r), has_stale_variate=r.node_id in stale) for r in round.local_records(traces)]
        if len(traces) < LEAST_CLIENTS:
            # Only the first updates are uncorrected. Later ones may be far shorter than a newcomer's will be.
            if traces and has_variates(task) and not (self.first or round.global_record.record.included):
                self.see(judge, list(traces.values()), claims)
            self.miss([Claim.of(record) for record in published])
            return {}
        return dict(zip(traces, self.see(judge, list(traces.values()), claims), strict=True))

    def miss(self, claims: Sequence[Claim]) -> None:
        """Note a round whose models are gone, or too few of them usable."""
        if len(claims) >= LEAST_CLIENTS and self._missed_loss is None:
            self._missed_loss = median_claim([claim.loss for claim in claims])

    def see(self, judge: Judge, traces: Sequence[Trace], claims: Sequence[Claim]) -> list[Verdict]:
        """Judge a round from its traces. Fewer than `LEAST_CLIENTS` get no verdicts, but may set the first scale."""
        task, now, loss = judge.task, Scale.of(traces), median_claim([claim.loss for claim in claims])
        if task and task.schedule:
            now = replace(now, learning_rate=median_claim([claim.learning_rate for claim in claims]))
        if self.first is None and loss is not None:
            self.first = self._estimated_first(judge, now, loss)
        first = self.first
        if first and first.learning_rate and now.learning_rate:  # After a warm-up, every update is longer.
            first = first.times(max(1.0, now.learning_rate / first.learning_rate))
        self.first, self.longest = self.first or now, LONGEST * max(now.length, (first or now).length)
        return judge.verdicts(traces, claims, first) if len(traces) >= LEAST_CLIENTS else []

    def _estimated_first(self, judge: Judge, now: Scale, loss: float) -> Scale | None:
        """Estimate the scale of the round in which training began, if this is not it."""
        falls = []
        if self._missed_loss:  # Updates shrink no faster than the loss, so this errs on the side of the honest.
            falls.append(self._missed_loss / max(loss, 1e-12))
        if judge.task and judge.task.start_from:  # The mean square of the gradients falls with the loss.
            falls.append(math.sqrt(judge.untrained_loss / max(loss, 1e-12)))
        return now.times(min(max(1.0, *falls), 1e12)) if falls else None


def diverged(excluded: Mapping[str, str], models: int) -> list[str]:
    """Return the clients whose models overflowed, if they are several and most of the round. They share a cause."""
    overflowed = [client for client, reason in excluded.items() if reason == "non-finite"]
    return overflowed if 2 * len(overflowed) > max(models, 2) else []


def has_variates(task: Task) -> bool:
    """Whether each client corrects its gradients by a control variate from the last round that included it."""
    return task.algorithm is not None and task.algorithm.name == "scaffold"


def with_stale_variates(task: Task, round: Round) -> set[str]:
    """Return the clients that published in this round, and whose control variate the round before did not renew."""
    if round.number == 1 or not has_variates(task):
        return set()
    return round.models.keys() - round.global_record.record.included
