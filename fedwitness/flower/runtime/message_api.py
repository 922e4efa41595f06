"""Speaks Flower's Message API: to the strategy that a ServerApp starts, and to a ClientApp."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedwitness.fl_nodes.weights import Weights

from ..plan import RecordKeys, Trained
from .strategies import built_in_name

# (a message's type, its content) -> one client's reply
Send = Callable[[str, RecordDict], Message]

_ROUND = "server-round"


@dataclass
class MessageServer:
    """The arguments of `Strategy.start`."""

    strategy: Any
    initial_arrays: ArrayRecord
    num_rounds: int
    timeout: float | None
    train_config: ConfigRecord | None
    evaluate_config: ConfigRecord | None
    evaluate_fn: Callable[[int, ArrayRecord], Mapping[str, Any] | None] | None

    @property
    def keys(self) -> RecordKeys:
        strategy = self.strategy
        return RecordKeys(strategy.arrayrecord_key, strategy.configrecord_key, strategy.weighted_by_key)

    def sample_sizes(self, clients: int) -> tuple[int, int, int]:
        """Return how many clients train in a round, how many evaluate, and how many must be there."""
        s = self.strategy
        train, evaluate = (
            max(int(clients * fraction), least) if fraction else 0
            for fraction, least in ((s.fraction_train, s.min_train_nodes), (s.fraction_evaluate, s.min_evaluate_nodes))
        )
        return train, evaluate, s.min_available_nodes

    def first_model(self, send: Send) -> Weights:
        return _weights(self.initial_arrays)

    def config(self, round_id: int) -> dict[str, Any]:
        """Return a round's training config, without the round's number."""
        config = {name: value for name, value in (self.train_config or {}).items() if name != _ROUND}
        is_proximal = built_in_name(self.strategy) == "FedProx"
        return config | ({"proximal-mu": self.strategy.proximal_mu} if is_proximal else {})

    def evaluate_on_server(self, round_id: int, weights: Weights) -> Mapping[str, Any]:
        return (self.evaluate_fn and self.evaluate_fn(round_id, _record(weights))) or {}

    def evaluate_on_clients(self, round_id: int, weights: Weights, clients: Iterable[Send]) -> Mapping[str, Any]:
        config = self.evaluate_config or {}
        try:
            replies = [send("evaluate", _request(self.keys, round_id, weights, config)) for send in clients]
        except Exception as error:
            if "No evaluate function registered" in str(error):  # Flower logs this, and goes on.
                return {}
            raise
        return self.strategy.aggregate_evaluate(round_id, replies) or {}


def train(send: Send, keys: RecordKeys, round_id: int, weights: Weights, config: Mapping[str, Any]) -> Trained:
    content = send("train", _request(keys, round_id, weights, config)).content
    arrays, metrics = list(content.array_records.values()), list(content.metric_records.values())
    if len(arrays) != 1 or len(metrics) != 1 or keys.count not in metrics[0]:
        raise ValueError(f"its reply must hold one ArrayRecord, and one MetricRecord with {keys.count!r}")
    return Trained(_weights(arrays[0]), metrics[0][keys.count], metrics[0].get("train_loss"))


def _request(keys: RecordKeys, round_id: int, weights: Weights, config: Mapping[str, Any]) -> RecordDict:
    return RecordDict({keys.arrays: _record(weights), keys.config: ConfigRecord({**config, _ROUND: round_id})})


def _record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in weights.items()})


def _weights(record: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in record.items()}
