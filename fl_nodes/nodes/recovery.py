"""Brings a server's strategy back to an open round: after a restart, or at the start of a repair."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedwitness.chaincode import records

from .. import history
from ..algorithms.secure.steps import are_as_signed
from ..defenses.server_data import Evaluator
from ..strategy import Strategy
from .collection import RoundResults
from .node import Node
from .runtime import ServerRuntime
from .state import StateStore
from .task_view import ForgedRecord, TaskView


@dataclass(frozen=True)
class Recovery:
    """Each method leaves the strategy as it was just before the round's cohort was drawn.

    `inherited` are the rounds that a repair takes over from its parent. It closes the last of them again.
    """

    node: Node[ServerRuntime]
    view: TaskView
    strategy: Strategy
    evaluator: Evaluator
    state: StateStore
    inherited: Sequence[history.Round]

    def to_open_round(self, record: records.GlobalModel) -> list[records.LocalModel]:
        """Go to the round that `record` opened. Returns the records that the round before included."""
        gateway, view, now = self.node.gateway, self.view, record.round_id
        repaired = self.inherited[-1] if self.inherited else None
        own = history.rounds(view.task, view.history(gateway, now), repaired)
        self._restore(now, itertools.chain(self.inherited[:-1], (_verified(one) for one in own if one.closing_record)))
        if now == view.first_round:
            return repaired.local_records(record.included) if repaired else []
        if view.task.secure:
            return []
        last = view.records_of(gateway, now - 1)
        return [last[client].record for client in record.included]

    def to_repaired_round(self) -> tuple[list[records.LocalModel], RoundResults]:
        """Go to the last inherited round. Returns what the round before included, and its own results."""
        (*earlier, again), parent = self.inherited, self.view.task.repairs
        assert parent and parent.without is not None
        self._restore(again.number, earlier)
        removed = set(parent.without).intersection(again.global_record.record.cohort)
        results = RoundResults.before_the_rules(again).without(dict.fromkeys(removed, "removed"))
        return earlier[-1].local_records(earlier[-1].included) if earlier else [], results

    def _restore(self, round_id: int, earlier: Iterable[history.Round]) -> None:
        if not self.state.recall(round_id):
            self.strategy.catch_up(earlier, self.node.store.load, self.evaluator)


def _verified(closed: history.Round) -> history.Round:
    """Require the very records that the server read in a round. Others would give its rules another state."""
    assert closed.closing_record
    record, groups = closed.closing_record.record, [closed.steps[group] for group in sorted(closed.steps)]
    read = {c: answer.tx_id for c, answer in closed.answers.items() if record.excluded.get(c) not in records.UNREAD}
    results = records.results_digest([steps[-1].request.tx_id for steps in groups]) if groups else None
    is_same = (records.inputs_digest(read), results) == (record.inputs_sha256, record.results_sha256)
    if not (is_same and all(are_as_signed(steps, closed.keys) for steps in groups)):
        raise ForgedRecord(f"the gateway shows other records of round {closed.number} than the server read before")
    return closed
