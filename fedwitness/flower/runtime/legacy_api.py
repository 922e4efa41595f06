"""Speaks Flower's earlier API: to a strategy of `flwr.server.strategy`, and to a `NumPyClient` or a `Client`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.common import (
    Code,
    EvaluateIns,
    FitIns,
    GetParametersIns,
    Parameters,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.compat.common import recorddict_compat as compat

from fedwitness.fl_nodes.weights import Weights

from ..plan import Trained
from .message_api import Send
from .strategies import built_in_name


@dataclass
class LegacyServer:
    """What `server_fn` returns, or what a `DefaultWorkflow` is called with."""

    strategy: Any
    num_rounds: int
    timeout: float | None
    keys = None

    def sample_sizes(self, clients: int) -> tuple[int, int, int]:
        """Return how many clients train in a round, how many evaluate, and how many must be there."""
        strategy = self.strategy
        evaluate = strategy.num_evaluation_clients(clients)[0] if strategy.fraction_evaluate else 0
        return strategy.num_fit_clients(clients)[0], evaluate, strategy.min_available_clients

    def first_model(self, send: Send) -> Weights:
        if (parameters := self.strategy.initial_parameters) is None:
            reply = send("get_parameters", compat.getparametersins_to_recorddict(GetParametersIns({})))
            parameters = _succeeded(compat.recorddict_to_getparametersres(reply.content, keep_input=True)).parameters
        return _weights(parameters)

    def config(self, round_id: int) -> dict[str, Any]:
        """Return a round's training config."""
        strategy = self.strategy
        config = dict(strategy.on_fit_config_fn(round_id)) if strategy.on_fit_config_fn else {}
        return config | ({"proximal_mu": strategy.proximal_mu} if built_in_name(strategy) == "FedProx" else {})

    def evaluate_on_server(self, round_id: int, weights: Weights) -> Mapping[str, Any]:
        result = self.strategy.evaluate(round_id, _parameters(weights))
        return {**result[1], "loss": result[0]} if result else {}

    def evaluate_on_clients(self, round_id: int, weights: Weights, clients: Iterable[Send]) -> Mapping[str, Any]:
        strategy, results = self.strategy, []
        config = strategy.on_evaluate_config_fn(round_id) if strategy.on_evaluate_config_fn else {}
        for send in clients:
            request = compat.evaluateins_to_recorddict(EvaluateIns(_parameters(weights), config), keep_input=True)
            result = compat.recorddict_to_evaluateres(send("evaluate", request).content)
            if result.status.code == Code.EVALUATE_NOT_IMPLEMENTED:
                return {}
            results.append((None, _succeeded(result)))
        loss, metrics = strategy.aggregate_evaluate(round_id, results, [])
        return {**metrics, "loss": loss}


def train(send: Send, weights: Weights, config: Mapping[str, Any]) -> Trained:
    request = compat.fitins_to_recorddict(FitIns(_parameters(weights), dict(config)), keep_input=True)
    result = _succeeded(compat.recorddict_to_fitres(send("train", request).content, keep_input=True))
    return Trained(_weights(result.parameters), result.num_examples, result.metrics.get("train_loss"))


def _succeeded(result: Any) -> Any:
    if result.status.code != Code.OK:
        raise ValueError(f"the client answered {result.status.code.name}: {result.status.message}")
    return result


def _parameters(weights: Weights) -> Parameters:
    return ndarrays_to_parameters(list(weights.values()))


def _weights(parameters: Parameters) -> Weights:
    return {str(place): values for place, values in enumerate(parameters_to_ndarrays(parameters))}
