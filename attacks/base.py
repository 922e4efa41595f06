"""What an attack is. Built-in attacks and users' own are written against this alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.hooks import Train
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.metrics import MetricContext
from fedwitness.fl_nodes.weights import Weights
from fedwitness.interceptor.actions import Action, Forward
from fedwitness.interceptor.taps import Chunk

CLIENT_HOOKS = (
    "attack_data",
    "attack_hyperparameters",
    "attack_training",
    "attack_after_training",
    "attack_together",
    "attack_record",
)
SERVER_HOOKS = ("attack_aggregate",)
TRAFFIC_HOOKS = ("attack_request", "attack_reply")

# This far into a reply is the model itself: past any TLS handshake and HTTP header.
MODEL_OFFSET = 2048


@dataclass(frozen=True)
class Context:
    """All that a hook is told. `node_id` is the compromised node or, for traffic, the client on the link."""

    round_id: int
    node_id: str
    clients: tuple[str, ...]
    rng: np.random.Generator
    state: dict[Any, Any]
    extra: Mapping[str, Any]


@dataclass(frozen=True)
class NodeContext(Context):
    """A compromised node also knows the global model that opened the round."""

    classes: int
    global_model: Weights
    included: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class TrainingContext(NodeContext):
    train: Train
    hyperparameters: Hyperparameters


@dataclass(frozen=True, kw_only=True)
class CollusionContext(NodeContext):
    """`honest` holds this round's updates of the clients under no attack, if the attack declares `sees_honest`."""

    cohort: tuple[str, ...]
    honest: dict[str, Weights]


class Attack:
    """Override the hooks that you need. Each gets its own copy of a value, and returns the one to use."""

    #: A capability that a real attacker may lack: whether `attack_together` is shown the honest updates.
    sees_honest: Any = False

    def check(self, data: DataSet) -> None:
        """Before training: raise ValueError if the attack does not fit the data."""

    def measure(self, context: MetricContext) -> Mapping[str, float | None]:
        """After every round: columns for metrics.csv, such as the attack's success."""
        return {}

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        """On a client, each round: the samples that it is about to train on."""
        return samples

    def attack_hyperparameters(self, settings: Hyperparameters, context: NodeContext) -> Hyperparameters:
        """On a client: the settings that it trains with. Its record still claims the server's."""
        return settings

    def attack_training(self, samples: Samples, context: TrainingContext) -> Weights | None:
        """On a client, in place of its training: the update. `context.train` trains; None leaves it to the client."""
        return None

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        """On a client: local minus global, for each trained tensor. Buffers are not in it."""
        return update

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        """Once a round, for all its clients in the cohort: their updates by node id."""
        return updates

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        """On a client: the metadata that it is about to sign and publish."""
        return fields

    def attack_aggregate(self, weights: Weights, context: NodeContext) -> Weights:
        """On the server: the model that it is about to sign as the round's result, buffers aside."""
        return weights

    def attack_request(self, chunk: Chunk, context: Context) -> Action:
        """In the interceptor: bytes from the node that asks for a model."""
        return Forward()

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        """In the interceptor: bytes from the node that serves a model."""
        return Forward()


def overridden(attack: Attack, hooks: tuple[str, ...]) -> list[str]:
    return [hook for hook in hooks if getattr(type(attack), hook) is not getattr(Attack, hook)]


def require_class(label: int, data: DataSet) -> None:
    if label >= data.classes:
        raise ValueError(f"there is no class {label}: the data has 0 to {data.classes - 1}")
