"""Brings a server's strategy back to an open round: after a restart, or at the start of a repair."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedwitness.chaincode import records

from .. import history
from ..defenses.server_data import Evaluator
from ..strategy import Strategy
from .collection import RoundResults
from .node import Node
from .runtime import ServerRuntime
from .state import StateStore
from .task_view import TaskView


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
        self._restore(now, itertools.chain(self.inherited[:-1], (one for one in own if one.closing_record)))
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
