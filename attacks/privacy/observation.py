"""What one party holds after a run. An attack on privacy is given this and nothing else."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.weights import Weights

from .model import ObservedModel

Observer = Literal["server", "auditor", "member", "eavesdropper", "global-models"]


@dataclass(frozen=True)
class Records:
    """Samples as the model takes them, with their targets `y` and the client that each belongs to."""

    inputs: NDArray[Any]
    y: NDArray[Any]
    clients: NDArray[np.str_]

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Records":
        return Records(self.inputs[rows], self.y[rows], self.clients[rows])

    @staticmethod
    def joined(parts: Sequence["Records"]) -> "Records":
        return Records(
            *(np.concatenate([getattr(part, name) for part in parts]) for name in ("inputs", "y", "clients"))
        )


@dataclass(frozen=True)
class Update:
    """One client's update in a round, or the weighted mean of several clients' updates."""

    #: What the observer computed it from.
    source: Literal["local model", "sum", "global models"]
    #: Returns the change of each trained tensor, in float64.
    change: Callable[[], Weights]
    #: Each client's weight in the mean. Empty if the observer does not know who took part.
    weights: Mapping[str, float] = field(default_factory=dict)
    #: Each client's number of samples. Empty if the observer cannot read the ledger.
    num_samples: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ObservedRound:
    """A round whose global model the observer holds."""

    number: int
    hyperparameters: Hyperparameters
    #: Returns the model that the round started from.
    global_model: Callable[[], Weights]
    updates: Sequence[Update]

    def closest_update(self, client: str) -> Update | None:
        """Return the update that mixes this client with the fewest others, or else one whose clients are unknown."""
        with_client = [update for update in self.updates if client in update.weights]
        unknown = next((update for update in self.updates if not update.weights), None)
        return min(with_client, key=lambda update: len(update.weights), default=unknown)


@dataclass(frozen=True)
class Observation:
    """All that an observer holds. Every observer also knows the model's code, input scaling and training settings."""

    observer: Observer
    #: The clients whose data the attack is after.
    victims: tuple[str, ...]
    #: How many clients the server asks in a round, which counts as a training setting.
    clients_per_round: int
    #: The rounds from `from_round` to `to_round`.
    rounds: Sequence[ObservedRound]
    model: ObservedModel
    #: The ledger's records, if the observer can read them.
    ledger: Sequence[dict[str, Any]]
    #: For each file that it holds, by SHA-256: a function that returns the file's arrays.
    files: Mapping[str, Callable[[], Weights]]
    #: A member's own training samples.
    own_records: Records | None
    #: If the attack declares `needs_candidates`: records in random order, of which only some were trained on.
    candidates: Records | None
    #: Follows from the run's seed, and is the same for every observer.
    rng: np.random.Generator

    def first_updates(self) -> Iterator[tuple[ObservedRound, Update, list[str]]]:
        """Yield each victim's closest update of the first round that has one, once, with the victims that it is for."""
        left = list(self.victims)
        for one in self.rounds:
            closest = {client: one.closest_update(client) for client in left}
            for update in one.updates:
                if clients := [client for client in left if closest[client] is update]:
                    yield one, update, clients
            left = [client for client in left if closest[client] is None]
