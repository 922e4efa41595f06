"""The points at which a node can be made to misbehave. Honest nodes pass through the very same ones."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any, Protocol

from fedwitness.chaincode.records import Exclusion, GlobalModel

from ..data.samples import Samples
from ..learning.engine import Hyperparameters
from ..weights import Weights


class Train(Protocol):
    def __call__(
        self, samples: Samples, hyperparameters: Hyperparameters | None = None, start: Weights | None = None
    ) -> Weights:
        """Train from the global model, plus the update `start` if given. Gives the result minus the global model."""


class Hooks:
    """As it stands, an honest node. A client's hooks come first, and each node's are in the order that they fire."""

    @property
    def remembered(self) -> list[dict[Any, Any]]:
        """The places where the hooks keep something from round to round."""
        return []

    def join(self, num_samples: int) -> int:
        return num_samples

    def data(self, samples: Samples, round_id: int, base: Weights) -> Samples:
        return samples

    def hyperparameters(self, settings: Hyperparameters, round_id: int, base: Weights) -> Hyperparameters:
        return settings

    def training(
        self, samples: Samples, train: Train, settings: Hyperparameters, round_id: int, base: Weights
    ) -> Weights:
        return train(samples)

    def update(self, update: Weights, round_id: int, base: Weights) -> Weights:
        return update

    def together(self, update: Weights | None, opening: GlobalModel, base: Weights | None) -> Future[Weights] | None:
        """Also called, with no update, by a client that declines. A future holds the update to use instead."""
        return None

    def record(self, fields: dict[str, Any], round_id: int, base: Weights) -> dict[str, Any]:
        return fields

    def serve_local(self, weights: Weights, round_id: int, base: Weights) -> Weights | None:
        """What it hands out when asked for the model that it signed. None refuses."""
        return weights

    def exclusions(self, round_id: int, base: Weights, usable: Mapping[str, int]) -> dict[str, Exclusion]:
        """Usable models to leave out, each with the reason to give."""
        return {}

    def emphasis(self, round_id: int, base: Weights, usable: Mapping[str, int]) -> dict[str, float]:
        """A factor on each model's weight."""
        return dict.fromkeys(usable, 1.0)

    def aggregate(self, weights: Weights, round_id: int, base: Weights, included: Mapping[str, int]) -> Weights:
        """The model that it is about to publish as the result of `round_id`."""
        return weights

    def cohort(self, drawn: list[str], round_id: int, base: Weights, members: Collection[str]) -> list[str]:
        return drawn

    def serve_global(self, weights: Weights, round_id: int, reader: str) -> Weights | None:
        return weights


class Report(Protocol):
    """Tells whoever watches what a node does. Nothing in the protocol depends on it."""

    def __call__(self, kind: str, /, **details: Any) -> None: ...


def unheard(kind: str, /, **details: Any) -> None:
    """The `Report` for when nobody watches."""
