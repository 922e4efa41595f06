"""The server: it owns the task, opens each round, and closes it with the next global model."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal

from .collection import Collector, Harvest
from .defenses.pipeline import Candidate, Pipeline
from .learning.engine import Hyperparameters
from .measuring import ServerData
from .node import Node, describe
from .randomness import generator
from .round_rules import summarise
from .selection import Selection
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
        rules: tuple[Selection, Pipeline],
        own: ServerData,
        round_timeout: float,
    ) -> None:
        self.node = node
        self._task = task
        self._hyperparameters = hyperparameters
        self._selection, self._pipeline = rules
        self._own = own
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
            cohort = self._selection.draw(self._view.roster, 1, [])
            opening, block = self._publish(node.store.save(weights), None, Harvest(), cohort)
            told: Future[None] | None = None
            while opening.cohort:
                round_id, harvest = opening.round_id, collector.collect(opening, block)
                if told:
                    told.result()  # Before any plug-in, since scoring borrows the engine and the generators.
                if harvest.included:
                    weights, harvest = self._aggregate(weights, harvest, round_id)
                is_last = round_id == task.rounds
                cohort = [] if is_last else self._selection.draw(self._view.roster, round_id + 1, harvest.included)
                # Unless the stop rule needs it first, the score is worked out while the clients train.
                score = evaluator.submit(self._own.measure, weights, round_id)
                reached = self._has_reached_target(score)
                opening, block = self._publish(node.store.save(weights), opening, harvest, [] if reached else cohort)
                seconds, started = time.monotonic() - started, time.monotonic()
                told = evaluator.submit(self._tell_result, opening, score, seconds)
            if told is None or not (is_last or reached):
                raise TrainingFailed("the task has no clients left")
            told.result()
        finish = records.Finish(
            task_id=task.task_id,
            node_id=node.node_id,
            round_id=opening.round_id,
            sha256=opening.sha256,
            reason="accuracy" if reached else "rounds",
            accuracy=score.result()["accuracy"] or 0.0,
        )
        node.report("taskFinish", node_id=node.node_id, reason=finish.reason)
        node.line.submit("taskFinish", finish)
        return finish

    def _has_reached_target(self, score: Future[dict[str, Any]]) -> bool:
        target = self._task.stop_at_accuracy
        return target is not None and (score.result()["accuracy"] or 0.0) >= target

    def _aggregate(self, base: Weights, harvest: Harvest, round_id: int) -> tuple[Weights, Harvest]:
        node, tensors, started = self.node, self._task.model.tensors, time.monotonic()
        root = None
        if self._pipeline.aggregator.root_samples:
            rng = generator(self._task.cohort_rule.seed, round_id, node.node_id, "root")
            root = self._own.root_model(base, self._hyperparameters, rng)
            if first_non_finite(root):
                root = base  # Its training diverged, so it vouches for no direction.
            harvest = replace(harvest, root_sha256=node.store.save(root).sha256)
        candidates = [
            Candidate(r.node_id, r.num_samples, partial(load_weights, node.store.path(r.sha256), tensors))
            for r in harvest.included
        ]
        outcome = self._pipeline.run(round_id, base, candidates, root)
        for label, seen in outcome.seen.items():
            rejected = [client for client in seen if outcome.excluded.get(client) == f"filtered:{label}"]
            filters = bool(self._pipeline.rules[label].filters)
            node.report("rule", round_id=round_id, label=label, seen=seen, rejected=rejected, filters=filters)
        node.report("phase", round_id=round_id, seconds_aggregation=time.monotonic() - started)
        included = [record for record in harvest.included if record.node_id not in outcome.excluded]
        harvest = replace(harvest, included=included, excluded=harvest.excluded | outcome.excluded)
        if outcome.weights is None:
            node.report("skip", round_id=round_id, why=outcome.why_skipped)
            return base, replace(harvest, skipped="by-rule")
        samples = {record.node_id: record.num_samples for record in included}
        return node.hooks.aggregate(outcome.weights, round_id, base, samples), harvest

    def _publish(
        self, model: StoredModel, last: records.GlobalModel | None, harvest: Harvest, cohort: list[str]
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
                    "cohort": cohort,
                    "included": [local.node_id for local in harvest.included],
                    "excluded": harvest.excluded,
                    "inputs_sha256": records.inputs_digest(harvest.tx_ids),
                    "skipped": harvest.skipped,
                    "root_sha256": harvest.root_sha256,
                }
            )
            node.report("metadataPublish", node_id=node.node_id, cohort=len(record.cohort), **describe(record))
            try:
                return record, node.line.submit("metadataPublish", record).block
            except Refusal as refusal:
                if refusal.reason != "stale-membership":
                    raise
                self._view.refresh_roster(node.line)
                if roster.changes == record.membership:
                    raise
                cohort = cohort and self._selection.draw(roster, round_id, harvest.included)

    def _tell_result(self, closing_record: records.GlobalModel, score: Future[dict[str, Any]], seconds: float) -> None:
        self.node.report(
            "round",
            round=closing_record.round_id - 1,
            **score.result(),
            reported_training_accuracy=closing_record.training_accuracy,
            reported_test_accuracy=closing_record.test_accuracy,
            included=closing_record.included,
            excluded=closing_record.excluded,
            skipped=closing_record.skipped,
            sha256=closing_record.sha256,
            is_final=not closing_record.cohort,
            seconds=seconds,
        )
