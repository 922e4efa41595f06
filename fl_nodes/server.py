"""The server: it owns the task, opens each round, and closes it with the next global model."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import Roster

from .collection import Collector, Harvest, PastRound
from .defenses.pipeline import Candidate, Pipeline
from .defenses.upsample import Scout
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
        upsample = self._selection.upsample
        self._scout = upsample and Scout(upsample, partial(own.target_loss, upsample.target))
        self._round_timeout = round_timeout
        self._global_digests: set[str] = set()
        node.report("taskCreate", node_id=node.node_id, clients=len(task.members), rounds=task.rounds)
        node.line.submit("taskCreate", task)
        self._view = TaskView(node.line, task.task_id, task.public_key)
        self._view.join(node.line, 0, node.address)

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        """Its store also holds the clients' models, and those it serves to nobody."""
        is_member = self._view.roster.clients.get(caller.node_id) == caller.public_key
        return self.node.offered(sha256, caller.node_id) if is_member and sha256 in self._global_digests else None

    def run(
        self, weights: Weights, past: Sequence[PastRound] = (), while_paused: Callable[[], float] = float
    ) -> records.Finish:
        """A repair starts by closing the last of `past` again. `while_paused` gives the seconds that it waited."""
        node, task = self.node, self._task
        # Round 1 waits for the joins, so that start-up does not eat into its timeout.
        all(self._view.has_joined(node.line, m.node_id, self._round_timeout) for m in task.members)
        with closing(Transfers()) as transfers, ThreadPoolExecutor(1) as evaluator:
            collector = Collector(node, self._view, transfers, self._round_timeout)
            if past:
                weights = self._relive(past)
            started, inherited = time.monotonic(), past[-1].harvest if past else None
            opening, block = (past[-1].opening, 0) if past else self._open_first_round(weights)
            told: Future[None] | None = None
            while opening.cohort:
                round_id, harvest, inherited = opening.round_id, inherited or collector.collect(opening, block), None
                if told:
                    told.result()  # Before any plug-in, since scoring borrows the engine and the generators.
                started += while_paused()
                weights, harvest = self._settle(weights, harvest, round_id)
                is_last, model = round_id == task.rounds, node.store.save(weights)
                self._scout_result(weights, harvest)
                cohort = [] if is_last else self._invite(round_id + 1, weights, model.sha256, harvest)
                # Unless the stop rule needs it first, the score is worked out while the clients train.
                score = evaluator.submit(self._own.measure, weights, round_id, is_last)
                reached = self._has_reached_target(score)
                opening, block = self._publish(model, opening, harvest, [] if reached else cohort)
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

    def _open_first_round(self, weights: Weights) -> tuple[records.GlobalModel, int]:
        model = self.node.store.save(weights)
        return self._publish(model, None, Harvest(), self._invite(1, weights, model.sha256, Harvest()))

    def _relive(self, past: Sequence[PastRound]) -> Weights:
        """Brings the rules and the hooks to where they stood in the last of these rounds. Gives its global model."""
        last = Harvest()
        for earlier in past:
            opening, weights = earlier.opening, self._loader(earlier.opening)()
            if earlier is not past[0]:
                self._scout_result(weights, last)
            self._invite(opening.round_id, weights, opening.sha256, last, earlier.roster)
            if earlier is not past[-1]:
                last = self._settle(weights, earlier.harvest, opening.round_id)[1]
        return weights

    def _settle(self, base: Weights, harvest: Harvest, round_id: int) -> tuple[Weights, Harvest]:
        censored = self.node.hooks.exclusions(round_id, base, harvest.samples)
        harvest = harvest.without(censored).with_quorum(self._task.min_clients)
        return self._aggregate(base, harvest, round_id) if harvest.included else (base, harvest)

    def _scout_result(self, weights: Weights, harvest: Harvest) -> None:
        if self._scout:
            self._scout.see(weights, harvest.excluded, {r.node_id: self._loader(r) for r in harvest.included})

    def _invite(
        self, round_id: int, weights: Weights, sha256: str, last: Harvest, roster: Roster | None = None
    ) -> list[str]:
        hooks, roster = self.node.hooks, roster or self._view.roster
        cohort = hooks.cohort(self._draw(roster, round_id, last), round_id, weights, roster.clients)
        for reader in cohort:
            self.node.offer(sha256, reader, weights, hooks.serve_global(weights, round_id, reader))
        return cohort

    def _draw(self, roster: Roster, round_id: int, last: Harvest) -> list[str]:
        return self._selection.draw(roster, round_id, last.included, self._favoured(roster))

    def _favoured(self, roster: Roster) -> list[str]:
        return self._scout.favoured(roster.clients) if self._scout else []

    def _loader(self, record: records.ModelRecord) -> Callable[[], Weights]:
        return partial(load_weights, self.node.store.path(record.sha256), self._task.model.tensors)

    def _has_reached_target(self, score: Future[dict[str, Any]]) -> bool:
        target = self._task.stop_at_accuracy
        return target is not None and (accuracy := score.result()["accuracy"]) is not None and accuracy >= target

    def _aggregate(self, base: Weights, harvest: Harvest, round_id: int) -> tuple[Weights, Harvest]:
        node, started = self.node, time.monotonic()
        root = None
        if self._pipeline.aggregator.root_samples:
            rng = generator(self._task.cohort_rule.seed, round_id, node.node_id, "root")
            root = self._own.root_model(base, self._hyperparameters, rng)
            if first_non_finite(root):
                root = base  # Its training diverged, so it vouches for no direction.
            harvest = replace(harvest, root_sha256=node.store.save(root).sha256)
        emphasis = (
            node.hooks.emphasis(round_id, base, harvest.samples) if self._pipeline.aggregator.uses_weights else {}
        )
        candidates = [
            Candidate(r.node_id, r.num_samples, self._loader(r), emphasis.get(r.node_id, 1.0)) for r in harvest.included
        ]
        outcome = self._pipeline.run(round_id, base, candidates, root)
        for label, seen in outcome.seen.items():
            rejected = [client for client in seen if outcome.excluded.get(client) == f"filtered:{label}"]
            filters = bool(self._pipeline.rules[label].filters)
            node.report("rule", round_id=round_id, label=label, seen=seen, rejected=rejected, filters=filters)
        node.report("phase", round_id=round_id, seconds_aggregation=time.monotonic() - started)
        harvest = harvest.without(outcome.excluded)
        if outcome.weights is None:
            node.report("skip", round_id=round_id, why=outcome.why_skipped)
            return base, replace(harvest, skipped="by-rule")
        return node.hooks.aggregate(outcome.weights, round_id, base, harvest.samples), harvest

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
                    "favoured": cohort and self._favoured(roster),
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
                cohort = cohort and self._draw(roster, round_id, harvest)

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
