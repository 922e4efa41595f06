"""What a ServerApp asks for, as plain values."""

from dataclasses import dataclass
from typing import Any

from fedwitness.fl_nodes.weights import Weights


@dataclass(frozen=True)
class RecordKeys:
    """Where a message of the Message API holds the model and the config, and its reply the sample count."""

    arrays: str
    config: str
    count: str


@dataclass(frozen=True)
class AppPlan:
    """All that the nodes need to know of a ServerApp."""

    #: The scenario's values that stand for its strategy, by their dotted keys.
    settings: dict[str, Any]
    #: In the app's own dtypes.
    first_model: Weights
    #: The training config of each round, and lastly once more that of the last, for the final model's record.
    configs: list[dict[str, Any]]
    #: None for an app with a `NumPyClient` or a `Client`.
    keys: RecordKeys | None


@dataclass(frozen=True)
class Trained:
    """A ClientApp's reply to a request for training."""

    weights: Weights
    count: Any
    loss: Any
