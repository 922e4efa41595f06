"""The points at which a node can be made to misbehave. Honest nodes pass through the very same ones."""

from collections.abc import Mapping
from typing import Any, Protocol

from .data.samples import Samples
from .learning.engine import Hyperparameters
from .weights import Weights


class Hooks:
    """As it stands, an honest node. A client's hooks are listed in the order that they fire."""

    def data(self, samples: Samples, round_id: int, base: Weights) -> Samples:
        return samples

    def training(self, settings: Hyperparameters, round_id: int, base: Weights) -> Hyperparameters:
        return settings

    def update(self, update: Weights, round_id: int, base: Weights) -> Weights:
        return update

    def record(self, fields: dict[str, Any], round_id: int, base: Weights) -> dict[str, Any]:
        return fields

    def aggregate(
        self, weights: Weights, round_id: int, base: Weights, included: Mapping[str, int]
    ) -> Weights:
        """The server's one hook: the model that it is about to publish as the result of `round_id`."""
        return weights


class Report(Protocol):
    """Tells whoever watches what a node does. Nothing in the protocol depends on it."""

    def __call__(self, kind: str, /, **details: Any) -> None: ...
