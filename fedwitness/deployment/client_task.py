"""Runs one task on a deployed client: it trains on its own data in each round that samples it."""

import secrets
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedwitness.attacks.model_access import TaskModel
from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.defenses.budget import PrivacyBudget
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest, remove_scratch_files, retention_of
from fedwitness.fl_nodes.model_file import weights_to_bytes
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.worker import run_clients
from fedwitness.fl_nodes.weights import UnusableModel, size_limit
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, RunFailed
from ..experiment.commitments import Committer
from ..experiment.learner import Learner
from ..experiment.nodes import ClientSetup, build_client
from ..runs.folder import replacing
from ..runs.locks import exclusive_lock
from ..scenarios.own_code import own_plug_ins
from ..scenarios.schema import Scenario
from .agreement import agree_with_task, require_task_model
from .client_role import ClientRole
from .fresh_start import confirm_fresh_start
from .key_changes import require_privacy_budget, with_current_keys
from .logging import log_event
from .own_comparison import comparison_file, prepare_comparison
from .own_data import READING, Reading
from .own_setup import OwnSetup, log_notes
from .private_files import reading
from .runtime import DeployedClient
from .succession import participation_in
from .survey_client import SurveyClient
from .task_folder import FINAL_MODEL, reseeded
from .unseen_rows import unseen_rows

_FINAL_FETCH_SECONDS = 60.0


class ClientTask:
    """A client's part in the server's current task. Creating one waits for that task, and builds the client for it."""

    def __init__(self, role: ClientRole, own: OwnSetup) -> None:
        self._role, self._config, self._status = role, role.config, role.status
        #: After `run`, this compares the final model with training alone. No other role need wait for that.
        self.compare: Callable[[], None] = lambda: None
        self._view = role.await_task((survey := SurveyClient(role, own)).answer)
        try:
            survey.check(self._view.task)
            self._client, self._learner = self._build(own)
        except BadSetting:
            role.calls.leaving()
            raise

    def run(self) -> records.Finish:
        """Join, train to the task's end, and save its final model, unless a withdrawal has ended it."""
        role, view, client = self._role, self._view, self._client
        role.calls.accepting()  # It may have left before.
        view.on_key_change = lambda change: role.status.log(change.in_words())
        role.serve(with_current_keys(client.holder, view, role.gateway))
        try:
            final = run_clients({self._config.name: client}, role.gateway, self._first_round, self._drawn)
        except Refusal as refusal:
            if refusal.reason == "conflict":
                fixed = "its number of samples cannot change once it has joined"
                raise BadSetting("", f"{fixed}. Undo that, or ask to be admitted under a new name.") from None
            if refusal.reason == "too-many-samples":
                raise BadSetting("data", f"{refusal}. Set data.samples_per_client.") from None
            raise
        finish = view.await_finish(role.gateway)
        if role.audit:
            role.audit.check_through(final)
        role.require_not_withdrawn()
        if finish.reason != "withdrawal":
            self._save_final(final)
            if self._config.compare_alone:
                file = comparison_file(self._config)
                self.compare = prepare_comparison(client, self._learner, final, file, role.status.log, self._unseen)
            if final.sha256 == view.global_record(role.gateway, view.first_round).sha256:
                role.status.log(
                    "warning: no round changed the model, so the final model is the one that the task started from"
                )
        return finish

    def is_followed(self) -> bool:
        """After `run`: whether it must go on even without `stay`, since it was started again or a silo withdrew."""
        role, view = self._role, self._view
        if view.had_finished and role.calls.task_number() > role.number:
            return True
        if not (withdrawn := set(view.withdrawn(role.gateway))):
            return False
        surveyed = view.task.survey.silos if view.task.survey else ()
        return not withdrawn.isdisjoint([*surveyed, *participation_in(view, role.gateway).first_rounds])

    def _build(self, own: OwnSetup) -> tuple[Client, Learner]:
        role, config, status, view, task = self._role, self._config, self._status, self._view, self._view.task
        home, name, number = config.home, config.name, config.share.number if config.share else 0
        read = Reading(model=task.model, share=number if config.share or own.scenario.data.samples_per_client else None)
        scenario, algorithm, defenses = agree_with_task(own.scenario, task, own.defenses)
        data, samples = read.samples(scenario, own.data)
        scenario = reseeded(scenario, role.number)  # Only now, so that its share of the data stays the same.
        log_notes(data, status)
        learner = Learner(scenario, data, will_fork=False)
        require_task_model(learner, task.model, status.log)
        emit = partial(log_event, status=status, metric=task.metric)
        remove_scratch_files(home.nodes, name)
        store = ModelStore(home.nodes, name, retention_of(task, home.nodes, [name]))
        try:
            engine = learner.engine_for(task.model, self._fetch_frozen)
        except UnusableModel as error:
            raise RunFailed(f"the server's file of frozen tensors does not fit its own task: {error}") from None
        self._confirm_start(scenario, data)
        state = StateFolder(home.memory, bool(own_plug_ins(scenario)), rounds_kept=0, emit=emit)
        model, budget_file = (
            TaskModel(lambda: engine, data, task.model.tensors),
            config.own_state / "privacy-budget.json",
        )
        require_privacy_budget(budget_file, defenses, config, view, role.gateway)
        budget = PrivacyBudget(budget_file, defenses, task.rounds, len(samples[0]), status.log)
        secret = secrets.token_hex(32)
        setup = ClientSetup(scenario, view, model, algorithm, defenses, state, secret=secret, budget=budget)
        self._unseen = unseen_rows(samples, task, config.own_state, status.log)
        setup = replace(setup, unseen=self._unseen)
        if task.commitments:
            read.write(own.scenario, config.own_state)
            setup = replace(setup, committer=Committer(scenario, view, engine, data, defenses, home.openings))
        runtime = DeployedClient(config.peers, view)
        exchange = role.audit.sharing_downloads(role.exchange) if role.audit else role.exchange
        node = Node(role.gateway, exchange, config.address, store, emit, runtime, peer_address=config.witness_for.get)
        return build_client(setup, node, lambda: samples), learner

    def _fetch_frozen(self, file: records.FrozenFile) -> Path:
        if file.size > size_limit(file.tensors):
            raise RunFailed(f"the task's file of frozen tensors has {file.size} bytes, which is more than they need")
        return self._role.fetch(file, "the model's frozen tensors")

    def _confirm_start(self, scenario: Scenario, data: DataSet) -> None:
        """Check a fresh start before joining, since the audit takes each join as a confirmation of it."""
        role, task = self._role, self._view.task
        if not (task.follows and task.follows.fresh) or task.start_from or self._view.has_own_join(role.gateway):
            return
        with reading(role.folder.archived(self._config.own_state / READING, 1)) as file:
            before = Reading.model_validate_json(file.read_bytes()).model.frozen if file.exists() else None
        confirm_fresh_start(scenario, data, task, role.fetch, before)
        self._status.log("it has built the task's first model from its seed too, so nobody has trained that model")

    def _first_round(self) -> tuple[int, int]:
        """Return the round to start with: after a restart the open one, unless the client has answered that."""
        gateway, view = self._role.gateway, self._view
        self._status.set_state("training")
        if not (record := view.last_global_record(gateway)):
            return 1, 0
        return record.round_id + view.has_answered(gateway, record.round_id), 0

    def _drawn(self, cohort: list[str]) -> list[Client]:
        self._role.require_not_withdrawn()
        return [self._client] if self._config.name in cohort else []

    def _save_final(self, final: records.GlobalModel) -> None:
        """Write the whole final model, with any frozen and tied tensors, which are in no round's file."""
        client, learner = self._client, self._learner
        file, task, store = self._config.home.path / FINAL_MODEL, client.view.task, client.node.store
        # A client that shares this folder may have written the file.
        if store.path(final.sha256).exists() and file.exists() and file_digest(file) == final.sha256:
            return
        if final.size > task.max_model_size:
            raise RunFailed(f"the final model has {final.size} bytes, which is more than the task allows")
        deadline, wanted = (
            time.monotonic() + _FINAL_FETCH_SECONDS,
            records.FileRef(sha256=final.sha256, size=final.size),
        )
        try:
            if not store.path(final.sha256).exists():
                keep = partial(store.receive, wanted, SERVER)
                client.node.fetch(client.view, final, wanted, keep, lambda: time.monotonic() < deadline)
            with exclusive_lock(self._config.own_state.parent), replacing(file) as draft:
                if task.model.frozen or task.model.tied:
                    weights = store.load(final.sha256, SERVER, task.model.tensors)
                    draft.write_bytes(weights_to_bytes(learner.whole_model(task.model, weights)))
                else:
                    shutil.copyfile(store.path(final.sha256), draft)
        except UnusableModel as error:
            raise RunFailed(f"the task has ended, but the server did not hand over the final model: {error}") from None
