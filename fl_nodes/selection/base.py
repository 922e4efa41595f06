"""What a selector is. Built-in selectors and users' own are written against this alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class SelectionContext:
    """All that a selector may read. `last_round` holds the records that the round before included."""

    round_id: int
    seed: str
    rng: np.random.Generator
    state: dict[Any, Any]
    last_round: list[dict[str, Any]]
    #: The clients that a defence's `favoured_clients` named, as the round's global record lists them.
    favoured: Sequence[str] = ()


# (the clients in node order, clients.per_round, context) -> the cohort
Selector = Callable[[list[str], int, SelectionContext], Iterable[str]]
