"""Loads a Flower app in this process, and calls it with seeded generators."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module
from operator import attrgetter
from typing import Any, NoReturn

import flwr
from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity

from fedwitness.fl_nodes.learning.engine import UnfitModel
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.randomness import generator, seed_libraries
from fedwitness.fl_nodes.weights import Weights

from ...errors import BadSetting
from ..client_state import Phase, kept_state
from ..plan import AppPlan, Trained, published
from ..project import Project
from . import legacy_api, message_api
from .capture import capture
from .legacy_api import LegacyServer
from .message_api import MessageServer
from .strategies import refusal, rule_settings

_RUN_ID = 1
# Flower's id for the server. Partition n gets the id n + 2.
_SERVER_ID = 1


class App:
    """A Flower app with so many clients. Each method raises `BadSetting` if the app's code fails. Not thread-safe.

    The nodes' `App` also has the `planned` run, and the clients' names in the order of their partitions.
    """

    def __init__(
        self, project: Project, clients: int, seed: int, planned: AppPlan | None = None, names: Sequence[str] = ()
    ) -> None:
        self._project = project
        self._clients = clients
        self._seed = seed
        self._planned = planned
        self._names = names
        self._partitions = {name: place for place, name in enumerate(names)}
        self._configs_compared = 0
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = _RUN_ID, _RUN_ID, _SERVER_ID
        logging.getLogger("flwr").setLevel(logging.WARNING)

    def settings(self) -> dict[str, Any]:
        """Return the scenario's values that stand for the app's strategy, by their dotted keys."""
        server = self._server
        with _blaming("reading the strategy"):
            cohort, evaluating, awaited = server.sample_sizes(self._clients)
            if not cohort:
                raise refusal("its strategy trains no client")
            if (needed := max(cohort, evaluating, awaited)) > self._clients:
                raise BadSetting("clients.count", f"the app's strategy needs {needed} clients, not {self._clients}")
            settings = {"rounds": int(server.num_rounds), "clients.per_round": int(cohort)}
            timeout = {"server.round_timeout": float(server.timeout)} if server.timeout else {}
            quorum = {} if getattr(server.strategy, "accept_failures", True) else {"server.min_clients": int(cohort)}
            return settings | timeout | quorum | rule_settings(server.strategy, cohort)

    def plan(self, rounds: int) -> AppPlan:
        """Return all that the nodes need to know of the ServerApp."""
        settings, server = self.settings(), self._server
        with _blaming("getting the first model"):
            first_model = server.first_model(partial(self._send, 0, 0, None))
        with _blaming("loading the ClientApp"):
            self._client_app  # noqa: B018
        configs = [self._config(round_id) for round_id in range(1, rounds + 1)]
        return AppPlan(settings, first_model, [*configs, configs[-1]], server.keys)

    def train(
        self, node_id: str, round_id: int, weights: Weights, asked: Mapping[str, Any], states: StateFolder
    ) -> Trained:
        """Have a client train from `weights`, with the config that the round's record holds."""
        plan = self._plan
        # The ledger's JSON does not tell 1.0 from 1, and an app may. Nor does the ledger hold paths or secrets.
        shown = published(known := plan.configs[round_id - 1])
        config = {name: known[name] if (name, value) in shown.items() else value for name, value in asked.items()}
        # In the app's order. Integers become floats once they are averaged, as in Flower.
        weights = {
            name: weights[name].astype(first.dtype) if round_id == 1 else weights[name]
            for name, first in plan.first_model.items()
        }
        send = partial(self._send, self._partitions[node_id], round_id, states)
        with _blaming("training"):
            if plan.keys:
                return message_api.train(send, plan.keys, round_id, weights, config)
            return legacy_api.train(send, weights, config)

    def evaluate(
        self, round_id: int, weights: Weights, states: StateFolder | None
    ) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Return the figures of the server's `evaluate_fn`, and the clients' as the strategy aggregates them."""
        plan = self._plan
        server, weights = self._server, {name: weights[name] for name in plan.first_model}
        self._compare_configs(round_id)
        with _blaming("the server's evaluate_fn"):
            self._seed_libraries(round_id, "server", "evaluate")
            on_server = server.evaluate_on_server(round_id, weights)
        with _blaming("the clients' evaluation"):
            rng, size = (
                generator(self._seed, round_id, "server", "flower/sample"),
                server.sample_sizes(self._clients)[1],
            )
            drawn = sorted(rng.permutation(self._clients)[:size].tolist())
            clients = [partial(self._send, partition, round_id, states) for partition in drawn]
            on_clients = server.evaluate_on_clients(round_id, weights, clients) if clients else {}
        self._compare_configs(round_id + 1)
        return on_server, on_clients

    def set_parameters(self, weights: Weights) -> NoReturn:
        """Refuse whoever takes this for an engine. Every use of one starts here."""
        raise UnfitModel("it needs to run the model, and a Flower app keeps its model to itself")

    def _compare_configs(self, last_round: int) -> None:
        """Refuse an app whose evaluation changes later training configs, since those were planned ahead."""
        plan = self._plan
        while self._configs_compared < min(last_round, len(plan.configs) - 1):
            round_id = self._configs_compared = self._configs_compared + 1
            if (config := self._config(round_id)) != (planned := plan.configs[round_id - 1]):
                raise refusal(
                    f"the app's training config for round {round_id} is {config!r:.200}, and before the run it was "
                    f"{planned!r:.200}. A config must follow from the round and the run config alone."
                )

    def _config(self, round_id: int) -> dict[str, Any]:
        with _blaming(f"making the config of round {round_id}"):
            self._seed_libraries(round_id, "server", "config")
            return self._server.config(round_id)

    @property
    def _plan(self) -> AppPlan:
        assert self._planned
        return self._planned

    @cached_property
    def _server(self) -> MessageServer | LegacyServer:
        with _blaming("the ServerApp"):
            app = self._load(self._project.server_app, ServerApp)
            context = Context(_RUN_ID, _SERVER_ID, {}, RecordDict(), dict(self._project.run_config))
            return capture(app, context, [_SERVER_ID + 1 + partition for partition in range(self._clients)])

    @cached_property
    def _client_app(self) -> ClientApp:
        return self._load(self._project.client_app, ClientApp)

    def _load(self, reference: str, kind: type) -> Any:
        if (folder := str(self._project.folder)) not in sys.path:
            sys.path.insert(0, folder)
        # Alike for both components, so that a module which they share draws the same in every process.
        self._seed_libraries(0, "server", "import")
        module, _, name = reference.partition(":")
        if not isinstance(app := attrgetter(name)(import_module(module)), kind):
            raise TypeError(f"{reference} is no {kind.__name__}")
        return app

    def _send(
        self, partition: int, round_id: int, states: StateFolder | None, kind: str, content: RecordDict
    ) -> Message:
        app, node_id = self._client_app, _SERVER_ID + 1 + partition
        phase: Phase = "evaluate" if kind == "evaluate" else "train"
        node_config = {"partition-id": partition, "num-partitions": self._clients}
        message = Message(content, dst_node_id=node_id, message_type=kind, group_id=str(round_id))
        with kept_state(states, self._names[partition] if states else "", round_id, phase, RecordDict) as held:
            context = Context(_RUN_ID, node_id, node_config, held["state"], dict(self._project.run_config))
            self._seed_libraries(round_id, str(partition), kind)
            reply = app(message, context)
            held["state"] = context.state
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp must return a Message, not {type(reply).__name__}")
        if reply.has_error():
            raise ValueError(f"partition {partition} replied with the error {reply.error.reason!r}")
        return reply

    def _seed_libraries(self, round_id: int, node: str, purpose: str) -> None:
        seed_libraries(generator(self._seed, round_id, node, f"libraries/flower/{purpose}"))


@contextmanager
def _blaming(doing: str) -> Iterator[None]:
    try:
        yield
    except BadSetting:
        raise
    except (Exception, SystemExit) as error:
        raise refusal(f"{doing} failed: {type(error).__name__}: {error!s:.600}{_advice(error)}") from error


def _advice(error: BaseException) -> str:
    if not isinstance(error, ImportError):
        return ""
    if (error.name or "").partition(".")[0] == "flwr":
        return f". The app is written for another version of Flower than {flwr.__version__}, which is installed."
    return ". Install the app's dependencies beside fedwitness."
