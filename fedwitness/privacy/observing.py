"""Works out the updates that an observer can compute from the files that it holds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from fedwitness.attacks.privacy.observation import ObservedRound, Update
from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.sums import GroupSum, open_sums
from fedwitness.fl_nodes.defenses.geometry import norm, shrinkage
from fedwitness.fl_nodes.exchange.store import read_file
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.weights import Weights, flatten

from ..evidence_folder.selection import Selection
from ..runs.timeline import Timeline
from .holdings import Holdings


class HeldFiles:
    """Reads an observer's files, and refuses any other."""

    def __init__(self, timeline: Timeline, digests: Collection[str]) -> None:
        named = Selection(timeline.entries).files
        self._timeline = timeline
        self._makers = {sha256: named[sha256].node_id for sha256 in sorted(digests)}

    def __contains__(self, sha256: str) -> bool:
        return sha256 in self._makers

    def load(self, sha256: str, maker: str = "", tensors: Sequence[records.Tensor] | None = None) -> Weights:
        return read_file(self._timeline.file(sha256, self._makers[sha256]), tensors)

    def model(self, sha256: str) -> Weights:
        return self.load(sha256, tensors=self._timeline.task.model.tensors)

    def readers(self) -> dict[str, Callable[[], Weights]]:
        return {sha256: partial(self.load, sha256) for sha256 in self._makers}


class RoundObserver:
    """Turns rounds into what one observer sees of them. A `member` knows its own updates, by `own_update(round)`."""

    def __init__(
        self,
        timeline: Timeline,
        holdings: Holdings,
        member: str | None = None,
        own_update: Callable[[int], Weights] | None = None,
    ) -> None:
        self.files = HeldFiles(timeline, holdings.files)
        self._task = timeline.task
        self._holdings = holdings
        self._member = member
        self._own_update = own_update

    def observe(self, one: Round) -> ObservedRound | None:
        """Return the round with every update that the observer can compute, or None if it lacks the global model."""
        start = one.global_record.record
        if start.sha256 not in self.files:
            return None
        updates = [*self._local_models(one), *self._sums(one), *self._global_step(one)]
        updates += [
            self._without_member(u, one.number) for u in updates if self._member in u.weights and len(u.weights) > 1
        ]
        settings = Hyperparameters.read(start.hyperparameters)
        return ObservedRound(one.number, settings, partial(self.files.model, start.sha256), updates)

    def _local_models(self, one: Round) -> Iterator[Update]:
        for record in one.local_records(one.usable):
            # A model that equals a global one is in that file, but nothing there says whose it is.
            if record.sha256 in self.files and (self._holdings.reads_ledger or self._holdings.sees_senders):
                change = partial(self._difference, record.sha256, one.global_record.record.sha256)
                yield self._attributed(Update("local model", change), one, [record.node_id])

    def _sums(self, one: Round) -> Iterator[Update]:
        if self._task.secure and self._holdings.reads_ledger:  # The seeds that unmask a sum are on the ledger.
            for group in open_sums(self._task, one, self.files.load):
                if group.request.sha256 in self.files:
                    yield self._attributed(Update("sum", partial(self._mean_of, group)), one, group.clients)

    def _global_step(self, one: Round) -> Iterator[Update]:
        assert one.closing_record
        start, end = one.global_record.record.sha256, one.closing_record.record.sha256
        if end in self.files and end != start:
            update = Update("global models", partial(self._difference, end, start, self._task.server_learning_rate))
            yield self._attributed(update, one, one.included if self._holdings.reads_ledger else _senders(one))

    def _attributed(self, update: Update, one: Round, clients: Sequence[str]) -> Update:
        """Add what the observer knows of the clients behind an update."""
        if self._holdings.reads_ledger:
            answers = one.answers
            samples = {client: answers[client].record.num_samples for client in clients}
            return replace(update, weights=client_weights(self._task, one, clients), num_samples=samples)
        return replace(update, weights=dict.fromkeys(clients, 1.0)) if self._holdings.sees_senders else update

    def _without_member(self, update: Update, number: int) -> Update:
        def change() -> Weights:
            assert self._member and self._own_update
            share = update.weights[self._member] / sum(update.weights.values())
            own = as_averaged(self._task, self._own_update(number))
            return {name: (mean - share * own[name]) / (1 - share) for name, mean in update.change().items()}

        others = [client for client in update.weights if client != self._member]
        weights, samples = {c: update.weights[c] for c in others}, {c: update.num_samples[c] for c in others}
        return Update(update.source, change, weights, samples)

    def _difference(self, end: str, start: str, rate: float = 1.0) -> Weights:
        change = difference(self.files.model(end), self.files.model(start), self._task)
        return {name: delta / rate for name, delta in change.items()}

    def _mean_of(self, group: GroupSum) -> Weights:
        trained = [tensor for tensor in self._task.model.tensors if not tensor.buffer]
        # A copy, or the sums of all rounds would stay in memory.
        parts = np.split(copy(group).update(), np.cumsum([np.prod(t.shape, dtype=int) for t in trained])[:-1])
        return {tensor.name: part.reshape(tensor.shape) for tensor, part in zip(trained, parts, strict=True)}


def difference(end: Weights, start: Weights, task: records.Task) -> Weights:
    """Return the change of each trained tensor, in float64."""
    names = (tensor.name for tensor in task.model.tensors if not tensor.buffer)
    return {name: np.asarray(end[name].astype(np.float64) - start[name].astype(np.float64)) for name in names}


def client_weights(task: records.Task, one: Round, clients: Sequence[str]) -> dict[str, float]:
    """Return each client's weight in the mean of their updates. Under `server-dp` they are equal."""
    answers, by_samples = one.answers, task.weighting == "samples" and not _server_dp(task)
    return {client: float(answers[client].record.num_samples if by_samples else 1) for client in clients}


def as_averaged(task: records.Task, update: Weights) -> Weights:
    """Return a client's update as it enters the mean: clipped under `server-dp`, and otherwise as it is."""
    if not (rule := _server_dp(task)):
        return update
    factor = shrinkage(norm(flatten(update, task.model.tensors)), cast(float, rule.parameters["max_norm"]))
    return {name: delta * factor for name, delta in update.items()}


def _server_dp(task: records.Task) -> records.Rule | None:
    return next((rule for rule in task.defenses if rule.name == "server-dp"), None)


def _senders(one: Round) -> list[str]:
    """Return the clients that offered a model or a masked vector."""
    return records.in_node_order({*one.models, *one.keys})
