"""The server: it owns the task, opens each round, and closes it with the next global model."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal

from .. import events, history, silo_scores
from ..algorithms.secure.server import Coordinator
from ..algorithms.secure.sums import mean_figures
from ..defenses.round_data import Outcome, RoundInputs
from ..defenses.server_data import scores_file
from ..exchange.store import StoredModel
from ..exchange.transfers import Transfers
from ..learning.engine import Hyperparameters
from ..model_file import ModelFile
from ..round_rules import median_accuracy, met_stop_rule, publishable, summarise
from ..strategy import Strategy
from ..weights import UnusableModel, Weights
from .collection import Collector, RoundResults
from .defense_routes import DefenseRoutes
from .evaluation import Measurement, ServerEvaluator
from .node import Node
from .recovery import Recovery
from .reporter import RoundReporter
from .runtime import ServerRuntime
from .score_collection import ScoreCollector
from .secure_server import SecureCollector
from .state import StateFolder, StateStore
from .steps import Step
from .task_view import POLL_SECONDS, TaskView
from .witnessing import WitnessCaller


class TrainingFailed(Exception):
    """The task cannot go on."""


@dataclass(frozen=True)
class OpenRound:
    """A round that is on the ledger. A repair, or a server that restarts, may have its `results` in hand."""

    record: records.GlobalModel
    block: int
    members: Sequence[str]
    results: RoundResults | None = None


@dataclass(frozen=True)
class NextModel:
    """A global model that is stored but not yet published. `account` holds its record's fields on the last round."""

    round_id: int
    weights: Weights
    stored: StoredModel
    base_sha256: str | None
    results: RoundResults = field(default_factory=RoundResults)
    account: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Invitation:
    """Whom a round is for, and what they get beside the model. The final model has an empty one."""

    cohort: list[str] = field(default_factory=list)
    favoured: list[str] = field(default_factory=list)
    payload: records.FileRef | None = None


class Server:
    """Runs a task. Creating one puts the task on the ledger, unless it is there. `run` goes on from the ledger."""

    def __init__(
        self,
        node: Node[ServerRuntime],
        strategy: Strategy,
        evaluator: ServerEvaluator,
        hyperparameters: Hyperparameters | Callable[[int], dict[str, Any]],
        round_timeout: float,
        state_folder: StateFolder | None = None,
    ) -> None:
        self.node = node
        self.task = task = strategy.task
        self._strategy = strategy
        self._evaluator = evaluator
        self._hyperparameters = hyperparameters
        self._round_timeout = round_timeout
        self._reporter = RoundReporter(node, task, evaluator)
        self._state = StateStore(state_folder, node.node_id, {} if strategy.is_replayable else strategy.parts)
        # Its store also holds the clients' files, and those it serves to nobody.
        self._public = {file.sha256 for file in (task.model.frozen, task.follows and task.follows.fresh) if file}
        if task.start_from:  # A silo trains alone from it, to compare.
            self._public.add(task.start_from.first_model_sha256)
        terms = task.secure.model_dump() if task.secure else None
        about: dict[str, Any] = {"clients": len(task.members), "rounds": task.rounds, "secure": terms}
        node.emit(events.TaskCreated(node_id=node.node_id, is_scored_at_silos=bool(task.score_every), **about))
        node.gateway.submit("taskCreate", task)
        self.view = TaskView(node.gateway, task.task_id, task.public_key)
        self.view.join(node.gateway, 0, node.address)
        self._scores = ScoreCollector(node, self.view, round_timeout)

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        """Return where the file is, if the caller has the right to it."""
        is_member = self.view.roster.clients.get(caller.node_id) == caller.public_key
        return self.node.store.path(sha256) if is_member and sha256 in self._public else None

    def run(self, first_model: Callable[[], Weights], inherited: Sequence[history.Round] = ()) -> records.Finish:
        """Run the task to its end. A repair starts by closing the last of `inherited` again."""
        node, reporter = self.node, self._reporter
        fallback = DefenseRoutes(node, self.view, self._strategy.rules.defenses).fetch
        with closing(Transfers(node.exchange.most_open)) as transfers, closing(reporter):
            plain = Collector(node, self.view, transfers, self._round_timeout, fallback)
            secure = SecureCollector(node, self.view, plain, transfers, self.new_coordinator)
            collector = secure if self.task.secure else plain
            current, measured = self._start(first_model, inherited), None
            started = time.monotonic()
            while current.record.cohort:
                results = current.results or collector.collect(current.record, current.block)
                self.call_witnesses(current, results)
                reporter.wait()
                paused = time.monotonic()
                node.runtime.before_closing(self.view)
                started += time.monotonic() - paused
                current, measured = self._advance(current, results)
                seconds, started = time.monotonic() - started, time.monotonic()
                reporter.report(current.record, measured.result, seconds)
            reporter.wait()
            measured = measured or self._measure(current.record)
            return self._finish(current.record, measured.result())

    def _advance(self, current: OpenRound, results: RoundResults) -> tuple[OpenRound, Future[Measurement]]:
        """Close a round and open the next. The new model is in memory only until it is scored."""
        with self._step("aggregating", round_id := current.record.round_id):
            model = self.close_round(current, results)
            self._state.keep(round_id)
        is_void = self.node.runtime.has_withdrawal()
        model.account["on_withdrawal"] = is_void
        invitation = Invitation() if is_void or round_id == self.task.rounds else self._invite(model)
        started, score = time.monotonic(), None
        if self.task.score_every:
            self._public.add(model.stored.sha256)
            score, inputs = self._scores.collect(current.record, results, model.stored.ref, is_void)
            model.account.update(silo_score=score, score_inputs_sha256=inputs)
        measured = self._reporter.measure(model.weights, round_id, score, time.monotonic() - started)
        if self.task.app:  # Its clients' evaluation may change the state that they train from next.
            measured.result()
        return self._publish(model, Invitation() if self._stop_reason(measured.result) else invitation), measured

    def _measure(self, record: records.GlobalModel) -> Future[Measurement]:
        return self._reporter.measure(self._load(record), record.round_id - 1, record.silo_score)

    def call_witnesses(self, current: OpenRound, results: RoundResults) -> None:
        """Have witnesses try each file that was lost, after all of the round's own transfers."""
        absent = {client for client, why in results.excluded.items() if why in ("absent", "dropped-out")}
        WitnessCaller(self.node, self.view, self._round_timeout).call(results.losses, current.members, absent)

    def new_coordinator(self, *parts: Any) -> Coordinator:
        """Return what decides a secure round's steps."""
        return Coordinator(*parts)

    def close_round(self, current: OpenRound, results: RoundResults) -> NextModel:
        """Aggregate a round's usable models, and store the result."""
        node, record = self.node, current.record
        account: dict[str, Any] = {"median_test_accuracy": median_accuracy(results.local_models, self.task)}
        if len(results.included) < self.task.min_clients:
            outcome = Outcome(excluded=dict.fromkeys(results.samples, "too-few-clients"))
            account["skipped"] = "too-few-clients"
        else:
            outcome = self._aggregate(current, results)
            account["skipped"] = "by-rule" if outcome.weights is None else None
            account["root_sha256"] = outcome.root_model and node.store.save(outcome.root_model).sha256
            if outcome.scores or outcome.measurements:
                account["scores_sha256"] = node.store.save(scores_file(outcome.scores, outcome.measurements)).sha256
        weights, results = outcome.weights or self._read(current.record.sha256), results.without(outcome.excluded)
        node.open_round(record.round_id + 1)
        stored, included = node.store.save(weights), self._strategy.candidates(results.local_models, node.store.load)
        self._strategy.observe(record.round_id, weights, included, results.excluded, self._evaluator)
        return NextModel(record.round_id + 1, weights, stored, record.sha256, results, account)

    def invite(self, model: NextModel, members: Sequence[str]) -> Invitation:
        """Draw the cohort of the round that `model` opens, and store its payload."""
        strategy, round_id = self._strategy, model.round_id
        favoured = strategy.favour(round_id, members)
        if not (cohort := strategy.sample_clients(round_id, members, model.results.local_models, favoured)):
            return Invitation()
        payload = strategy.broadcast(round_id, members)
        return Invitation(cohort, favoured, self.node.store.save(payload).ref if payload else None)

    def _invite(self, model: NextModel) -> Invitation:
        with self._step("drawing the clients", model.round_id):
            return self.invite(model, self.view.members())

    def _aggregate(self, current: OpenRound, results: RoundResults) -> Outcome:
        emit, strategy, record, started = self.node.emit, self._strategy, current.record, time.monotonic()
        base = self._read(current.record.sha256)
        if self.task.secure:
            candidates = strategy.group_candidates(results.sums, base)
        else:
            candidates = strategy.candidates(results.local_models, self.node.store.load, self.node.store.open)
        outcome = strategy.aggregate(RoundInputs(record, current.members, base, candidates, self._evaluator))
        self._emit_rules(record.round_id, outcome)
        emit(events.CostMeasured(round_id=record.round_id, seconds_aggregation=time.monotonic() - started))
        if outcome.weights is None:
            emit(events.RoundSkipped(round_id=record.round_id, why=outcome.why_skipped))
        return outcome

    def _emit_rules(self, round_id: int, outcome: Outcome) -> None:
        for label, seen in outcome.seen.items():
            rejected = [client for client in seen if outcome.excluded.get(client) == f"filtered:{label}"]
            filters = bool(self._strategy.pipeline.rules[label].filters)
            self.node.emit(
                events.RuleApplied(round_id=round_id, label=label, seen=seen, rejected=rejected, filters=filters)
            )

    def _publish(self, model: NextModel, invitation: Invitation) -> OpenRound:
        node, task, roster, results = self.node, self.task, self.view.roster, model.results
        asked = self._asked_in(model.round_id)
        while True:
            record = records.GlobalModel.model_validate(
                {
                    "task_id": task.task_id,
                    "round_id": model.round_id,
                    "node_id": node.node_id,
                    "role": "global",
                    **(mean_figures(results.sums) if task.secure else summarise(results.local_models)),
                    "hyperparameters": asked,
                    **model.stored.fields,
                    "base_sha256": model.base_sha256,
                    "min_clients": task.min_clients,
                    "membership": roster.changes,
                    **vars(invitation),
                    "included": list(results.samples),
                    "excluded": results.excluded,
                    "inputs_sha256": records.inputs_digest(results.tx_ids),
                    "results_sha256": results.results_sha256,
                    "skipped": None,
                    **model.account,
                }
            )
            self._make_public(record)
            node.runtime.before_opening(model.round_id, record.sha256)
            about = events.model_fields(record)
            node.emit(events.GlobalModelPublished(node_id=node.node_id, cohort=len(record.cohort), **about))
            try:
                block = node.gateway.submit("metadataPublish", record).block
                return OpenRound(record, block, self.view.members())
            except Refusal as refusal:
                if refusal.reason != "stale-membership":
                    raise
                self.view.refresh_roster(node.gateway)
                if roster.changes == record.membership:
                    raise
                invitation = self._invite(model) if invitation.cohort else invitation

    def _asked_in(self, round_id: int) -> dict[str, Any]:
        """Return a round's hyperparameters as its record holds them. An app has a config of its own for each round."""
        if callable(settings := self._hyperparameters):
            return settings(round_id)
        rate = settings.learning_rate * self._strategy.learning_rate_factor(round_id)
        return replace(settings, learning_rate=rate).published()

    def _make_public(self, record: records.GlobalModel) -> None:
        self._public.update(file.sha256 for file in (record, record.payload) if file)

    def _start(self, first_model: Callable[[], Weights], inherited: Sequence[history.Round]) -> OpenRound:
        """Open the first round, or find the one that is open."""
        node = self.node
        recovery = Recovery(node, self.view, self._strategy, self._evaluator, self._state, inherited)
        if found := self.view.last_global_record(node.gateway):
            return self._resume(found, recovery)
        # Round 1 waits for the joins, so that start-up does not eat into its timeout.
        if not node.runtime.has_seen_all_join():
            self._await_joins()
        if inherited:
            return self._repair(recovery)
        node.open_round(1)
        stored = node.store.save(weights := first_model())
        try:
            node.store.load(stored.sha256, node.node_id, self.task.model.tensors)
            if (start := self.task.start_from) and start.first_model_sha256 != stored.sha256:
                raise UnusableModel("wrong-digest", f"{start.name} has changed")
        except UnusableModel as fault:  # Signing it would be a proof against this server.
            raise TrainingFailed(
                f"the model is not built as it was when the task was created: {fault}. "
                "Give its builder the same files and a fixed seed, or start a new task."
            ) from None
        model = NextModel(1, weights, stored, self.task.parent.sha256 if self.task.parent else None)
        current = self._publish(model, self._invite(model))
        if self.task.start_from:
            self._reporter.report(current.record, self._reporter.measure(weights, 0).result, None)
        return current

    def _await_joins(self) -> None:
        """Wait until all have joined, or one has not for a round's time."""
        for member in self.task.members:
            awaited = {member.node_id}
            with self.node.runtime.awaiting("join", awaited.copy, 0):
                if not self._await_join(member.node_id):
                    return
                awaited.clear()

    def _await_join(self, client: str) -> bool:
        """Wait for the client to join, or to be no longer worth awaiting. Returns False if the time ran out."""
        gateway, runtime = self.node.gateway, self.node.runtime
        deadline, told = gateway.clock() + self._round_timeout, gateway.clock()
        while runtime.is_worth_awaiting(client):
            if self.view.has_joined(gateway, client, min(deadline - gateway.clock(), runtime.recheck_seconds)):
                break
            if gateway.clock() >= min(deadline, told + POLL_SECONDS):
                self.node.emit(events.AwaitingClients(round_id=1, clients=[client]))
                told = gateway.clock()
            if gateway.clock() >= deadline:
                return False
        return True

    def _repair(self, recovery: Recovery) -> OpenRound:
        *earlier, again = recovery.inherited
        for closed in earlier:  # So that a filter's rates are those of the whole line of rounds.
            self._emit_rules(closed.number, self._strategy.pipeline.recorded_outcome(closed))
        self.node.open_round(again.number)
        included, results = recovery.to_repaired_round()
        return replace(self._invite_again(again.global_record.record, again.members, included), results=results)

    def _resume(self, record: records.GlobalModel, recovery: Recovery) -> OpenRound:
        node, view, now = self.node, self.view, record.round_id
        node.emit(events.Resumed(round_id=now))
        node.open_round(now)
        first_unscored = 1 if self.task.start_from and now == 1 else max(node.runtime.scored + 2, view.first_round, 2)
        for unscored in (view.global_record(node.gateway, n) for n in range(first_unscored, now + 1)):
            self._reporter.report(unscored, self._measure(unscored).result, None)
            self._reporter.wait()
        if record.cohort:
            current = self._invite_again(record, view.members(record.membership), recovery.to_open_round(record))
            current = replace(current, results=self._scores.settled_results(record))
        else:
            current = OpenRound(record, 0, ())
        self._make_public(record)
        block = node.gateway.submit("metadataPublish", record).block  # It changes nothing, and tells its block.
        node.runtime.reopened(record, block, view.records_of(node.gateway, now).keys() - {node.node_id})
        return replace(current, block=block)

    def _invite_again(
        self, record: records.GlobalModel, members: Sequence[str], included: list[records.LocalModel]
    ) -> OpenRound:
        """Draw a round that is on the ledger once more, for what that does to the plug-ins' state."""
        weights, stored = self._load(record), StoredModel(record.sha256, record.size)
        self.invite(NextModel(record.round_id, weights, stored, record.base_sha256, RoundResults(included)), members)
        return OpenRound(record, 0, members)

    def _load(self, record: records.GlobalModel) -> Weights:
        return self.node.store.load(record.sha256, record.node_id, self.task.model.tensors)

    def _read(self, sha256: str) -> Weights:
        """Read a global model that this server has made. It is not checked, since an attack may have ruined it."""
        return ModelFile(self.node.store.path(sha256), self.task.model.tensors).weights()

    def _stop_reason(self, measured: Callable[[], Measurement]) -> Literal["accuracy", "score"] | None:
        """Return the stop rule that the model meets, if any. Only a task that has one waits for the score."""
        task = self.task
        if task.stop_at_accuracy is None and task.stop_at is None:
            return None
        return met_stop_rule(task, measured().score.accuracy, self._own_metric(measured()))

    def _own_metric(self, measured: Measurement) -> float | None:
        return publishable(measured.score.of(silo_scores.score_name(self.task)))

    def _finish(self, final: records.GlobalModel, measured: Measurement) -> records.Finish:
        node, task, reason = self.node, self.task, self._stop_reason(lambda: measured)
        is_void = node.runtime.has_withdrawal()
        if not (reason or is_void) and final.round_id <= task.rounds:
            raise TrainingFailed("the task has no clients left")
        finish = records.Finish(
            task_id=task.task_id,
            node_id=node.node_id,
            round_id=final.round_id,
            sha256=final.sha256,
            reason="withdrawal" if is_void else reason or "rounds",
            accuracy=measured.score.accuracy,
            score=self._own_metric(measured) if task.objective or task.stop_at is not None else None,
        )
        node.emit(events.TaskFinished(node_id=node.node_id, reason=finish.reason))
        if not self.view.had_finished:
            node.gateway.submit("taskFinish", finish)
        return finish

    def _step(self, what: str, round_id: int) -> AbstractContextManager[None]:
        return self.node.runtime.watch(Step(what, round_id, self.node.node_id))
