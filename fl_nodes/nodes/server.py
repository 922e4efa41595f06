"""The server: it owns the task, opens each round, and closes it with the next global model."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal

from ..defenses.pipeline import Pipeline
from ..exchange.store import StoredModel
from ..exchange.transfers import Transfers
from ..learning.engine import Hyperparameters
from ..round_rules import summarise
from ..selection.cohorts import Selection
from ..weights import UnusableModel, Weights, load_weights
from .collection import Collector, RoundResults
from .evaluation import ServerData
from .host import Host
from .node import Node, describe
from .past import PastRound, rounds_on_ledger
from .rulings import Rulings
from .state import StateFolder
from .steps import Step
from .task_view import TaskView


class TrainingFailed(Exception):
    pass


class Server:
    """Creating one creates its task on the ledger, unless it is there. It then goes on where the ledger ends."""

    def __init__(
        self,
        node: Node,
        task: records.Task,
        hyperparameters: Hyperparameters,
        rules: tuple[Selection, Pipeline],
        own: ServerData,
        round_timeout: float,
        host: Host | None = None,
        memory: StateFolder | None = None,
    ) -> None:
        self.node = node
        self._task = task
        self._hyperparameters = hyperparameters
        self._own = own
        self._round_timeout = round_timeout
        self._host = host or Host()
        self._global_digests: set[str] = set()
        node.report("taskCreate", node_id=node.node_id, clients=len(task.members), rounds=task.rounds)
        node.line.submit("taskCreate", task)
        self.view = TaskView(node.line, task.task_id, task.public_key)
        self.view.join(node.line, 0, node.address)
        self._rules = Rulings(node, task, self.view.roster, hyperparameters, rules, own, memory)

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        """Its store also holds the clients' models, and those it serves to nobody."""
        is_member = self.view.roster.clients.get(caller.node_id) == caller.public_key
        return self.node.offered(sha256, caller.node_id) if is_member and sha256 in self._global_digests else None

    def run(self, weights: Weights, inherited: Sequence[PastRound] = ()) -> records.Finish:
        """A repair starts by closing the last of `inherited` again."""
        node, task = self.node, self._task
        with closing(Transfers(node.exchange.most_open)) as transfers, ThreadPoolExecutor(1) as evaluator:
            collector = Collector(node, self.view, transfers, self._round_timeout, self._host)
            weights, opening, block, in_hand = self._start(weights, inherited)
            started, score, told = time.monotonic(), None, None
            while opening.cohort:
                round_id, harvest = opening.round_id, in_hand or collector.collect(opening, block)
                if told:
                    told.result()  # Before any plug-in, since scoring borrows the engine and the generators.
                started -= time.monotonic()
                self._host.before_closing(self.view)
                started += time.monotonic()
                with self._step("aggregating", round_id):
                    censored = node.hooks.exclusions(round_id, weights, harvest.samples)
                    # A harvest from the ledger lacks those already.
                    weights, harvest = self._rules.settle(weights, in_hand or harvest.without(censored), round_id)
                    in_hand = None
                    node.open_round(round_id + 1)
                    is_last, model = round_id == task.rounds, node.store.save(weights)
                    self._rules.scout_result(weights, harvest)
                    self._rules.state_store.keep(round_id)
                cohort = [] if is_last else self._invite(round_id + 1, weights, model, harvest)
                # Unless it takes every core or the stop rule needs it, the score is worked out while the clients train.
                score = evaluator.submit(self._measure, weights, round_id)
                if self._own.threads > 1:
                    score.result()
                reached = self._has_reached_target(score.result)
                opening, block = self._publish(model, opening, harvest, [] if reached else cohort)
                seconds, started = time.monotonic() - started, time.monotonic()
                told = evaluator.submit(self._tell_result, opening, score.result, seconds)
            if told:
                told.result()
        return self._finish(opening, score.result() if score else self._score(opening))

    def _start(
        self, weights: Weights, inherited: Sequence[PastRound]
    ) -> tuple[Weights, records.GlobalModel, int, RoundResults | None]:
        """The open round's model, record and block, and its harvest if that is in hand."""
        node = self.node
        if found := self.view.last_opening(node.line):
            return *self._reopen(found, inherited), None
        # Round 1 waits for the joins, so that start-up does not eat into its timeout.
        if not self._host.has_seen_all_join():
            self._await_joins()
        if inherited:
            last = inherited[-1]
            node.open_round(last.opening.round_id)
            return self._rules.relive(inherited, last.opening.round_id), last.opening, 0, last.harvest
        node.open_round(1)
        model = node.store.save(weights)
        try:
            load_weights(node.store.path(model.sha256), self._task.model.tensors)
        except UnusableModel as fault:  # Signing it would be a proof against this server.
            raise TrainingFailed(
                f"the model is not built as it was when the task was created: {fault}. "
                "Give its builder the same files and a fixed seed, or start a new task."
            ) from None
        return (
            weights,
            *self._publish(model, None, RoundResults(), self._invite(1, weights, model, RoundResults())),
            None,
        )

    def _await_joins(self) -> None:
        """Until all have joined, or one has not for a round's time."""
        line = self.node.line
        for client in (member.node_id for member in self._task.members):
            deadline = line.clock() + self._round_timeout
            while self._host.is_worth_awaiting(client) and not self.view.has_joined(
                line, client, deadline - line.clock()
            ):
                self.node.report("awaiting", round_id=1, clients=[client])
                if line.clock() >= deadline:
                    return

    def _reopen(
        self, opening: records.GlobalModel, inherited: Sequence[PastRound]
    ) -> tuple[Weights, records.GlobalModel, int]:
        node, view, now = self.node, self.view, opening.round_id
        node.report("resumed", round_id=now)
        node.open_round(now)
        for round_id in range(max(self._host.scored + 2, view.first_round, 2), now + 1):
            unscored = view.opened(node.line, round_id)
            self._tell_result(unscored, partial(self._score, unscored), None)
        if not opening.cohort:
            weights = self._rules.loader(opening)()
        elif self._task.keep_models == "all":
            own = rounds_on_ledger(view, node.line, view.first_round, now)
            weights = self._rules.relive(itertools.chain(inherited, own), now)
        else:
            models = view.local_models(node.line, now - 1) if now > view.first_round else {}
            last = RoundResults([models[client] for client in opening.included if client in models])
            weights = self._rules.relive(rounds_on_ledger(view, node.line, now, now), now, last)
        self._global_digests.add(opening.sha256)
        block = node.line.submit("metadataPublish", opening).block  # It changes nothing, and tells its block.
        self._host.reopened(opening, block, view.answered(node.line, now))
        return weights, opening, block

    def _finish(self, final: records.GlobalModel, score: dict[str, Any]) -> records.Finish:
        node, reached = self.node, self._has_reached_target(lambda: score)
        if not reached and final.round_id <= self._task.rounds:
            raise TrainingFailed("the task has no clients left")
        finish = records.Finish(
            task_id=self._task.task_id,
            node_id=node.node_id,
            round_id=final.round_id,
            sha256=final.sha256,
            reason="accuracy" if reached else "rounds",
            accuracy=score["accuracy"] or 0.0,
        )
        node.report("taskFinish", node_id=node.node_id, reason=finish.reason)
        if not self.view.had_finished:
            node.line.submit("taskFinish", finish)
        return finish

    def _score(self, closing_record: records.GlobalModel) -> dict[str, Any]:
        return self._measure(self._rules.loader(closing_record)(), closing_record.round_id - 1)

    def _measure(self, weights: Weights, round_id: int) -> dict[str, Any]:
        with self._step("scoring the model", round_id):
            return self._own.measure(weights, round_id, round_id == self._task.rounds)

    def _invite(self, round_id: int, weights: Weights, model: StoredModel, last: RoundResults) -> list[str]:
        with self._step("drawing the clients", round_id):
            return self._rules.invite(round_id, weights, model.sha256, last)

    def _step(self, what: str, round_id: int) -> AbstractContextManager[None]:
        return self._host.watch(Step(what, round_id, self.node.node_id))

    def _has_reached_target(self, score: Callable[[], dict[str, Any]]) -> bool:
        target = self._task.stop_at_accuracy
        return target is not None and (accuracy := score()["accuracy"]) is not None and accuracy >= target

    def _publish(
        self, model: StoredModel, last: records.GlobalModel | None, harvest: RoundResults, cohort: list[str]
    ) -> tuple[records.GlobalModel, int]:
        node, task, roster = self.node, self._task, self.view.roster
        round_id = last.round_id + 1 if last else 1
        self._global_digests.add(model.sha256)
        while True:
            record = records.GlobalModel.model_validate(
                {
                    "task_id": task.task_id,
                    "round_id": round_id,
                    "node_id": node.node_id,
                    "role": "global",
                    **summarise(harvest.included),
                    "hyperparameters": self._hyperparameters.published(),
                    **model.fields,
                    "base_sha256": last.sha256 if last else task.parent and task.parent.sha256,
                    "min_clients": task.min_clients,
                    "membership": roster.changes,
                    "cohort": cohort,
                    "included": [local.node_id for local in harvest.included],
                    "excluded": harvest.excluded,
                    "inputs_sha256": records.inputs_digest(harvest.tx_ids),
                    "skipped": harvest.skipped,
                    "root_sha256": harvest.root_sha256,
                    "median_test_accuracy": harvest.median_test_accuracy,
                    "favoured": cohort and self._rules.favoured(roster),
                }
            )
            self._host.opening(round_id, model.sha256)
            node.report("metadataPublish", node_id=node.node_id, cohort=len(record.cohort), **describe(record))
            try:
                return record, node.line.submit("metadataPublish", record).block
            except Refusal as refusal:
                if refusal.reason != "stale-membership":
                    raise
                self.view.refresh_roster(node.line)
                if roster.changes == record.membership:
                    raise
                cohort = cohort and self._rules.draw(roster, round_id, harvest)

    def _tell_result(
        self, closing_record: records.GlobalModel, score: Callable[[], dict[str, Any]], seconds: float | None
    ) -> None:
        self.node.report(
            "round",
            round=closing_record.round_id - 1,
            **score(),
            reported_training_accuracy=closing_record.training_accuracy,
            reported_test_accuracy=closing_record.test_accuracy,
            included=closing_record.included,
            excluded=closing_record.excluded,
            skipped=closing_record.skipped,
            sha256=closing_record.sha256,
            is_final=not closing_record.cohort,
            seconds=seconds,
        )
