"""The server: it owns the task, opens each round, and closes it with the next global model."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import Roster

from .collection import Collector, Harvest
from .defenses.pipeline import Candidate, Pipeline
from .defenses.upsample import Scout
from .learning.engine import Hyperparameters
from .measuring import ServerData
from .memory import Memory, Recollection
from .node import Node, describe
from .past import PastRound, rounds_on_ledger
from .randomness import generator
from .round_rules import summarise
from .selection import Selection
from .store import StoredModel
from .task_view import TaskView
from .transfers import Transfers
from .weights import Weights, first_non_finite, load_weights


class TrainingFailed(Exception):
    pass


class Host:
    """What the process around a server does at the turns of its rounds. As it stands, nothing."""

    #: The last round whose score is on record.
    scored = 0

    def opening(self, round_id: int, sha256: str) -> None:
        """Just before the round's global model is published."""

    def reopened(self, opening: records.GlobalModel, block: int, answered: Collection[str]) -> None:
        """The server has found this round open on the ledger, and is ready to go on with it."""

    def has_seen_all_join(self) -> bool:
        """It may wait for that. If not, the server asks the ledger about each client."""
        return False

    def is_worth_awaiting(self, client: str) -> bool:
        return True

    def before_closing(self, view: TaskView) -> None:
        """The time that this takes is no part of the round's."""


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
        memory: Memory | None = None,
    ) -> None:
        self.node = node
        self._task = task
        self._hyperparameters = hyperparameters
        self._selection, self._pipeline = rules
        self._own = own
        self._scout = self._selection.upsample and Scout(self._selection.upsample)
        self._round_timeout = round_timeout
        self._host = host or Host()
        self._global_digests: set[str] = set()
        # What the rules remember follows from the models, as long as those are kept and no hook had a hand in it.
        of_rules = [*self._selection.remembered, *self._pipeline.remembered, vars(self._scout) if self._scout else {}]
        parts = [*node.hooks.remembered, *(of_rules if task.keep_models != "all" or node.hooks.remembered else [])]
        self._recollection = Recollection(memory, node.node_id, parts)
        node.report("taskCreate", node_id=node.node_id, clients=len(task.members), rounds=task.rounds)
        node.line.submit("taskCreate", task)
        self.view = TaskView(node.line, task.task_id, task.public_key)
        self.view.join(node.line, 0, node.address)

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        """Its store also holds the clients' models, and those it serves to nobody."""
        is_member = self.view.roster.clients.get(caller.node_id) == caller.public_key
        return self.node.offered(sha256, caller.node_id) if is_member and sha256 in self._global_digests else None

    def run(self, weights: Weights, inherited: Sequence[PastRound] = ()) -> records.Finish:
        """A repair starts by closing the last of `inherited` again."""
        node, task = self.node, self._task
        with closing(Transfers(node.exchange.most_open)) as transfers, ThreadPoolExecutor(1) as evaluator:
            collector = Collector(node, self.view, transfers, self._round_timeout, self._host.is_worth_awaiting)
            weights, opening, block, in_hand = self._start(weights, inherited)
            started, score, told = time.monotonic(), None, None
            while opening.cohort:
                round_id, harvest = opening.round_id, in_hand or collector.collect(opening, block)
                if told:
                    told.result()  # Before any plug-in, since scoring borrows the engine and the generators.
                started -= time.monotonic()
                self._host.before_closing(self.view)
                started += time.monotonic()
                censored = node.hooks.exclusions(round_id, weights, harvest.samples)
                # A harvest from the ledger lacks those already.
                weights, harvest = self._settle(weights, in_hand or harvest.without(censored), round_id)
                in_hand = None
                node.open_round(round_id + 1)
                is_last, model = round_id == task.rounds, node.store.save(weights)
                self._scout_result(weights, harvest)
                self._recollection.keep(round_id)
                cohort = [] if is_last else self._invite(round_id + 1, weights, model.sha256, harvest)
                # Unless it takes every core or the stop rule needs it, the score is worked out while the clients train.
                score = evaluator.submit(self._own.measure, weights, round_id, is_last)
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
    ) -> tuple[Weights, records.GlobalModel, int, Harvest | None]:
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
            return self._relive(inherited, last.opening.round_id), last.opening, 0, last.harvest
        node.open_round(1)
        model = node.store.save(weights)
        return weights, *self._publish(model, None, Harvest(), self._invite(1, weights, model.sha256, Harvest())), None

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
            weights = self._loader(opening)()
        elif self._task.keep_models == "all":
            own = rounds_on_ledger(view, node.line, view.first_round, now)
            weights = self._relive(itertools.chain(inherited, own), now)
        else:
            models = view.local_models(node.line, now - 1) if now > view.first_round else {}
            last = Harvest([models[client] for client in opening.included if client in models])
            weights = self._relive(rounds_on_ledger(view, node.line, now, now), now, last)
        self._global_digests.add(opening.sha256)
        block = node.line.submit("metadataPublish", opening).block  # It changes nothing, and tells its block.
        self._host.reopened(opening, block, view.answered(node.line, now))
        return weights, opening, block

    def _relive(self, past: Iterable[PastRound], now: int, last: Harvest | None = None) -> Weights:
        """Brings the rules and the hooks to where they stood when the round `now` was open. Gives its global model."""
        last = last or Harvest()
        for number, earlier in enumerate(past):
            opening, weights = earlier.opening, self._loader(earlier.opening)()
            if number:
                self._scout_result(weights, last)
            if opening.round_id == now:
                self._recollection.recall(now)
            self._invite(opening.round_id, weights, opening.sha256, last, earlier.roster)
            if opening.round_id < now:
                last = self._settle(weights, earlier.harvest, opening.round_id)[1]
        return weights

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

    def _settle(self, base: Weights, harvest: Harvest, round_id: int) -> tuple[Weights, Harvest]:
        harvest = harvest.with_quorum(self._task.min_clients)
        return self._aggregate(base, harvest, round_id) if harvest.included else (base, harvest)

    def _scout_result(self, weights: Weights, harvest: Harvest) -> None:
        if self._scout:
            loaders = {record.node_id: self._loader(record) for record in harvest.included}
            self._scout.see(weights, harvest.excluded, loaders, self._own.target_loss)

    def _invite(
        self, round_id: int, weights: Weights, sha256: str, last: Harvest, roster: Roster | None = None
    ) -> list[str]:
        hooks, roster = self.node.hooks, roster or self.view.roster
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

    def _score(self, closing_record: records.GlobalModel) -> dict[str, Any]:
        round_id = closing_record.round_id - 1
        return self._own.measure(self._loader(closing_record)(), round_id, round_id == self._task.rounds)

    def _has_reached_target(self, score: Callable[[], dict[str, Any]]) -> bool:
        target = self._task.stop_at_accuracy
        return target is not None and (accuracy := score()["accuracy"]) is not None and accuracy >= target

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
                cohort = cohort and self._draw(roster, round_id, harvest)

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
