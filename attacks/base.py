"""What an attack is. Built-in attacks and users' own are written against this alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.weights import Weights
from fedwitness.interceptor.actions import Action, Forward
from fedwitness.interceptor.taps import Chunk

CLIENT_HOOKS = ("attack_data", "attack_training", "attack_after_training", "attack_record")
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


class Attack:
    """Override the hooks that you need. Each gets its own copy of a value, and returns the one to use."""

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        """On a client, each round: the samples that it is about to train on."""
        return samples

    def attack_training(self, settings: Hyperparameters, context: NodeContext) -> Hyperparameters:
        """On a client: the settings that it trains with. Its record still claims the server's."""
        return settings

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        """On a client: local minus global, for each trained tensor. Buffers are not in it."""
        return update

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
