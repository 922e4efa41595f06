"""What a ServerApp asks for, as plain values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedwitness.fl_nodes.weights import Weights

WITHHELD = "(withheld)"
_PATH_OR_URL = re.compile(r"[/\\]")
_NAME_OF_SECRET = re.compile(r"(?i:key|token|secret|passw(or)?d|passphrase|credential|auth)s?(?![a-z])")


def published(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a training config as the ledger holds it: without the texts that may be paths, URLs or secrets."""

    def is_private(name: str, value: Any) -> bool:
        texts = [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, str)]
        return any(_NAME_OF_SECRET.search(name) or _PATH_OR_URL.search(text) for text in texts)

    return {name: WITHHELD if is_private(name, value) else value for name, value in config.items()}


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
