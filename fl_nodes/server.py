"""The server: it owns the task, opens each round, and closes it with the next global model."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal

from .collection import Collector, Harvest
from .defenses.fedavg import AGGREGATORS, next_global_model
from .learning.engine import Hyperparameters, Score
from .node import Node, describe
from .round_rules import summarise
from .store import StoredModel
from .task_view import TaskView
from .transfers import Transfers
from .weights import Weights, first_non_finite, load_weights


class TrainingFailed(Exception):
    pass


class Server:
    """Creating one creates its task on the ledger."""

    def __init__(
        self,
        node: Node,
        task: records.Task,
        hyperparameters: Hyperparameters,
        measure: Callable[[Weights], Score],
        round_timeout: float,
    ) -> None:
        self.node = node
        self._task = task
        self._hyperparameters = hyperparameters
        self._measure = measure
        self._round_timeout = round_timeout
        self._global_digests: set[str] = set()
        node.report("taskCreate", node_id=node.node_id, clients=len(task.members), rounds=task.rounds)
        node.line.submit("taskCreate", task)
        self._view = TaskView(node.line, task.task_id, task.public_key)
        self._view.join(node.line, 0, node.address)

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        """Its store also holds the clients' models, and those it serves to nobody."""
        is_member = self._view.roster.clients.get(caller.node_id) == caller.public_key
        return self.node.store.path(sha256) if is_member and sha256 in self._global_digests else None

    def run(self, weights: Weights) -> records.Finish:
        node, task = self.node, self._task
        # Round 1 waits for the joins, so that start-up does not eat into its timeout.
        all(self._view.has_joined(node.line, m.node_id, self._round_timeout) for m in task.members)
        with closing(Transfers()) as transfers, ThreadPoolExecutor(1) as evaluator:
            collector = Collector(node, self._view, transfers, self._round_timeout)
            started = time.monotonic()
            opening, block = self._publish(node.store.save(weights), None, Harvest(), final=False)
            told: Future[None] | None = None
            while opening.cohort:
                harvest = collector.collect(opening, block)
                if told:
                    told.result()  # Before any hook, since scoring borrows the global generator.
                if harvest.included:
                    weights = self._aggregate(weights, harvest.included, opening.round_id)
                # Unless the stop rule needs it first, the score is worked out while the clients train.
                score = evaluator.submit(self._measure, weights)
                reached = self._has_reached_target(score)
                final = reached or opening.round_id == task.rounds
                opening, block = self._publish(node.store.save(weights), opening, harvest, final=final)
                seconds, started = time.monotonic() - started, time.monotonic()
                told = evaluator.submit(self._tell_result, opening, score, seconds)
            if told is None or not final:
                raise TrainingFailed("the task has no clients left")
            told.result()
        finish = records.Finish(
            task_id=task.task_id,
            node_id=node.node_id,
            round_id=opening.round_id,
            sha256=opening.sha256,
            reason="accuracy" if reached else "rounds",
            accuracy=score.result().accuracy or 0.0,
        )
        node.report("taskFinish", node_id=node.node_id, reason=finish.reason)
        node.line.submit("taskFinish", finish)
        return finish

    def _has_reached_target(self, score: Future[Score]) -> bool:
        target = self._task.stop_at_accuracy
        return target is not None and (score.result().accuracy or 0.0) >= target

    def _aggregate(self, base: Weights, included: list[records.LocalModel], round_id: int) -> Weights:
        task, store = self._task, self.node.store
        tensors = task.model.tensors
        rule = AGGREGATORS[task.aggregator.name](**task.aggregator.parameters)
        mean = rule((load_weights(store.path(r.sha256), tensors), r.num_samples) for r in included)
        weights = next_global_model(base, mean, task.server_learning_rate, tensors)
        if name := first_non_finite(weights):
            raise TrainingFailed(
                f"round {round_id}: the server's step overflows {name!r}; lower its learning rate"
            )
        return self.node.hooks.aggregate(
            weights, round_id, base, {r.node_id: r.num_samples for r in included}
        )

    def _publish(
        self, model: StoredModel, last: records.GlobalModel | None, harvest: Harvest, *, final: bool
    ) -> tuple[records.GlobalModel, int]:
        node, task, roster = self.node, self._task, self._view.roster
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
                    "hyperparameters": asdict(self._hyperparameters),
                    **model.fields,
                    "base_sha256": last.sha256 if last else task.parent and task.parent.sha256,
                    "min_clients": task.min_clients,
                    "membership": roster.changes,
                    "cohort": [] if final else roster.draw_cohort(round_id),
                    "included": [local.node_id for local in harvest.included],
                    "excluded": harvest.excluded,
                    "inputs_sha256": records.inputs_digest(harvest.tx_ids),
                    "skipped": "too-few-clients" if last and not harvest.included else None,
                }
            )
            node.report(
                "metadataPublish", node_id=node.node_id, cohort=len(record.cohort), **describe(record)
            )
            try:
                return record, node.line.submit("metadataPublish", record).block
            except Refusal as refusal:
                if refusal.reason != "stale-membership":
                    raise
                self._view.refresh_roster(node.line)
                if roster.changes == record.membership:
                    raise

    def _tell_result(self, closing_record: records.GlobalModel, score: Future[Score], seconds: float) -> None:
        self.node.report(
            "round",
            round=closing_record.round_id - 1,
            **asdict(score.result()),
            reported_training_accuracy=closing_record.training_accuracy,
            reported_test_accuracy=closing_record.test_accuracy,
            included=len(closing_record.included),
            excluded=closing_record.excluded,
            skipped=closing_record.skipped,
            sha256=closing_record.sha256,
            is_final=not closing_record.cohort,
            seconds=seconds,
        )
