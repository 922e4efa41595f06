"""Decides whether a consortium has a next task, and from which model that starts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from fedwitness.chaincode import records
from fedwitness.chaincode.task_ids import nth_task
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.lineage import Lineage, Participation
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.weights import UnusableModel, Weights
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from ..errors import InputError
from ..experiment.start_from import Source
from ..runs.folder import write_json
from ..scenarios.rule_checks import build_rules
from ..scenarios.schema import Scenario
from .config import ServerConfig
from .owner import Owner
from .private_files import reading
from .task_folder import MAX_TASKS, has_finished, read_task_number

_NO_EPSILON = (
    "the task adds privacy noise, and its ε would not count what the last model has learned of the silos. "
    "Ask for the next task without --from-last-model."
)


class NextTask(records.Strict):
    """next.json: the task that the owner has asked for with `silo next`."""

    format: Literal[1] = 1
    number: int
    from_last_model: bool


def ask_for_next(config: ServerConfig, from_last_model: bool) -> int:
    """Ask the server for another task, and return its number. This is safe while the server runs."""
    number = read_task_number(config)
    if has_finished(config):
        number += 1
    elif number == 1 or config.home.deployed_task.exists():
        raise InputError(f"task {number} has not finished. Ask for the next one when it has.")
    if number > MAX_TASKS:
        raise InputError(f"a consortium has at most {MAX_TASKS} tasks")
    if _adds_noise(config.scenario()) and from_last_model:
        raise InputError(_NO_EPSILON)
    write_json(_request_file(config), NextTask(number=number, from_last_model=from_last_model).model_dump())
    return number


@dataclass(frozen=True)
class Start:
    """How a task begins. `rounds` is None where the config says how many."""

    follows: records.Follows | None = None
    parent: records.Parent | None = None
    rounds: int | None = None
    request: NextTask | None = None


class Succession:
    """Reads a consortium's finished tasks from the ledger. A start follows from those and from next.json alone."""

    def __init__(self, config: ServerConfig, owner: Owner, gateway: Callable[[], GatewayClient]) -> None:
        self._config = config
        self._owner = owner
        self._gateway = gateway
        self._store = ModelStore(config.home.nodes, SERVER)
        self.view = cache(lambda task_id: TaskView(gateway(), task_id, owner.signer.identity.public_key))
        self._lineage = Lineage(cache(self._participation))

    def is_followed(self, number: int) -> bool:
        """Whether this finished task has a next one: on request, or since a silo has withdrawn from its model."""
        if self._request(number + 1):
            return True
        task_id = nth_task(self._owner.task_id, number)
        if not (withdrawn := self.withdrawn(task_id)):
            return False
        finish = self.view(task_id).await_finish(self._gateway())
        in_the_model = self._lineage.contributors(task_id, finish.round_id)
        return finish.reason == "withdrawal" or not in_the_model.isdisjoint(withdrawn)

    def withdrawn(self, task_id: str) -> list[str]:
        """Return every silo that has withdrawn in this task or before it, and strike them off the register."""
        view = self.view(task_id)
        names = [*(view.task.follows.withdrawn if view.task.follows else ()), *view.withdrawn(self._gateway())]
        for name in self._owner.members().keys() & names if names else ():
            self._owner.remove(name)
        return records.in_node_order(names)

    def start_of(self, number: int, scenario: Scenario, stored: records.Task | None) -> Start:
        """Return how this task begins. One that is `stored` has begun, and keeps its start."""
        request = self._request(number)
        if number == 1:
            return Start()
        if stored:
            return Start(stored.follows, stored.parent, None if request else stored.rounds)
        last = nth_task(self._owner.task_id, number - 1)
        follows = records.Follows(task_id=last, withdrawn=self.withdrawn(last))
        if request and request.from_last_model and _adds_noise(scenario):
            raise InputError(_NO_EPSILON)
        goes_on = request.from_last_model if request else not _adds_noise(scenario)
        parent = self._newest_model_without(follows) if goes_on else None
        if request:
            return Start(follows, parent, request=request)
        planned = self._lineage.rounds_before(last, self.view(last).task.rounds + 1)
        kept = self._lineage.rounds_before(parent.task_id, parent.round_id) if parent else 0
        return Start(follows, parent, max(planned - kept, 1))

    def is_outdated(self, number: int, start: Start) -> bool:
        """Whether a silo has withdrawn, or the owner has asked for another start, since `start_of` gave this one."""
        if not (follows := start.follows):
            return False
        return self.withdrawn(follows.task_id) != follows.withdrawn or self._request(number) != start.request

    def source_of(self, parent: records.Parent) -> Source:
        """Return the parent's model, as something to start from."""
        task = self.view(parent.task_id).task

        def load() -> Weights:
            files = [(parent.sha256, task.model.tensors)]
            files += [(frozen.sha256, frozen.tensors)] if (frozen := task.model.frozen) else []
            try:
                return {k: v for sha256, tensors in files for k, v in self._store.load(sha256, SERVER, tensors).items()}
            except UnusableModel as error:
                raise InputError(f"the model of {parent.task_id} in {self._store.folder} is damaged: {error}") from None

        return Source(parent.task_id, parent.sha256, load, task)

    def _newest_model_without(self, follows: records.Follows) -> records.Parent | None:
        """Return the newest model that holds nothing of the withdrawn silos, and that `keep_models` has left."""
        reason = "the newest model that holds nothing of the withdrawn silos" if follows.withdrawn else "the last model"
        for task_id, round_id in self._lineage.models_without(follows.withdrawn, follows.task_id):
            view = self.view(task_id)
            sha256 = view.global_record(self._gateway(), round_id).sha256
            if view.task.keep_models == "all" or self._store.path(sha256).exists():
                return records.Parent(task_id=task_id, round_id=round_id, sha256=sha256, reason=reason)
        return None

    def _participation(self, task_id: str) -> Participation:
        return participation_in(self.view(task_id), self._gateway())

    def _request(self, number: int) -> NextTask | None:
        with reading(_request_file(self._config)) as file:
            request = NextTask.model_validate_json(file.read_bytes()) if file.exists() else None
        return request if request and request.number == number else None


def participation_in(view: TaskView, gateway: GatewayClient) -> Participation:
    """Return who took part in a finished task."""
    found = Participation(view.task)
    for round_id in range(1, view.await_finish(gateway).round_id + 1):
        found.add(view.global_record(gateway, round_id))
    return found


def describe_start(start: Start, rounds: int) -> str:
    """Say in a sentence where a later task starts, and why."""
    assert start.follows
    parent, withdrawn = start.parent, ", ".join(start.follows.withdrawn[:10])
    origin = f"the model that round {parent.round_id - 1} of {parent.task_id} gave" if parent else "a new model"
    why = f", without {withdrawn}" if withdrawn else ""
    return f"it follows {start.follows.task_id}, and trains {rounds} rounds from {origin}{why}"


def _adds_noise(scenario: Scenario) -> bool:
    return any(isinstance(defense, GaussianMechanism) for defense in build_rules(scenario).defenses)


def _request_file(config: ServerConfig) -> Path:
    return config.own_state / "next.json"
