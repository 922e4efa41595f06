"""Takes an algorithm's corrections out of the updates. Under SCAFFOLD, each update carries the others' gradients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.geometry import gram
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.strategy import Strategy


@dataclass(frozen=True)
class OwnUpdate:
    """What a client's own data gave to its update of a round."""

    node: str
    round_id: int
    file: Path

    def load(self) -> Vector:
        return np.asarray(np.load(self.file))


@dataclass(frozen=True)
class Corrected:
    """A round's own updates, and the earlier ones that its corrections add up to, each with its factor."""

    own: list[OwnUpdate]
    earlier: list[tuple[OwnUpdate, float]]


class Corrections:
    """Follows a replay. `store` writes an array under a name, and returns its file."""

    def __init__(self, strategy: Strategy, store: Callable[[str, Vector], Path]) -> None:
        self._strategy, self._store = strategy, store
        self._states: dict[str, dict[Any, Any]] = {}
        self._latest: dict[str, OwnUpdate] = {}

    def take_out(self, closed: Round, nodes: list[str], updates: Iterable[Vector], factors: Vector) -> Corrected:
        """Divide the updates of a round that has just been replayed. `factors` are their weights in its aggregate."""
        algorithm, payload = self._strategy.rules.algorithm, self._strategy.broadcast(closed.number, closed.members)
        settings = Hyperparameters.read(closed.global_record.record.hyperparameters)
        own, added, earlier = list[OwnUpdate](), np.zeros(()), list(self._latest.values())
        for record, update, factor in zip(closed.local_records(nodes), updates, factors, strict=True):
            state = self._states.setdefault(record.node_id, {})
            values = algorithm.own_update(update, payload, state, settings, record.num_samples)
            file = self._store(f"own-{closed.number}-{len(own)}", values)
            own.append(OwnUpdate(record.node_id, closed.number, file))
            added = added + factor * (update - values)
        self._latest |= {one.node: one for one in own}
        products = gram(np.array([*(one.load() for one in earlier), added]))
        fitted = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1])[0]
        return Corrected(own, list(zip(earlier, fitted.tolist(), strict=True)))
