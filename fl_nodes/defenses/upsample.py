"""Finds the clients that teach the model one class. NLAFL drops them, and `upsample` asks them more often."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, get_args

from pydantic import Field

from fedwitness.chaincode.records import MAX_MEMBERS, TransferFault, in_node_order
from fedwitness.chaincode.roster import ticket

from ..weights import Weights
from .base import Defense

# Rounds of watching before the first choice, by whether single updates are seen.
USUAL_WATCH = {True: 15, False: 30}


class Ranking:
    """Each client's mean observation. The lowest is the most useful."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def observe(self, client: str, value: float | None, less: float | None = 0.0) -> None:
        if value is not None and less is not None and math.isfinite(value - less):
            self._sums[client] += value - less
            self._counts[client] += 1

    def lowest(self, count: int, among: Iterable[str]) -> list[str]:
        """A client that was never observed is never chosen."""
        observed = in_node_order(client for client in among if client in self._counts)
        return in_node_order(heapq.nsmallest(count, observed, key=lambda c: self._sums[c] / self._counts[c]))


@dataclass(frozen=True)
class Upsample(Defense):
    """Draws the `count` clients that do most for the class `target` with `factor` times the usual weight.

    The server scores each update, or with `sees: aggregate` only their mean, by the change in its loss on that
    class. The authors' code passes over the clients on the attacker's list; this passes over those whose last
    model did not arrive.

    Source: Severi et al., "Network-Level Adversaries in Federated Learning", 2022.
    """

    target: Annotated[int, Field(ge=0)] = 0
    count: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] = 10
    factor: Annotated[float, Field(gt=1, le=1000)] = 2.0
    sees: Literal["each", "aggregate"] = "each"
    watch: Annotated[int, Field(ge=1)] | None = None

    @property
    def first_round(self) -> int:
        return (self.watch or USUAL_WATCH[self.sees == "each"]) + 2

    def draw(self, clients: Collection[str], favoured: Sequence[str], size: int, seed: str, round_id: int) -> list[str]:
        """Without replacement, by the keys of Efraimidis and Spirakis. With nobody favoured, it is `uniform`."""
        chosen, total = set(favoured), len(clients)
        others = (total - self.factor * len(chosen)) / (total - len(chosen)) if len(chosen) < total else 0

        def key(client: str) -> tuple[float, bytes]:
            drawn, weight = ticket(seed, round_id, client), self.factor if client in chosen else others
            return -math.log1p(-(int.from_bytes(drawn) >> 203) / 2**53) / weight if weight > 0 else math.inf, drawn

        return in_node_order(heapq.nsmallest(size, clients, key=key))


class Scout:
    """The server's side of `upsample`. It rests on the server's data, so its choice goes on the ledger."""

    def __init__(self, settings: Upsample) -> None:
        self._settings = settings
        self._ranking = Ranking()
        self._loss: float | None = None
        self._rounds = 0
        self._unreachable: set[str] = set()

    def see(
        self,
        result: Weights,
        excluded: Mapping[str, str],
        included: Mapping[str, Callable[[], Weights]],
        loss_on_class: Callable[[int, Weights], float | None],
    ) -> None:
        loss_of = partial(loss_on_class, self._settings.target)
        before, self._loss = self._loss, loss_of(result)
        for client, load in included.items():
            self._ranking.observe(client, loss_of(load()) if self._settings.sees == "each" else self._loss, before)
        self._unreachable.difference_update(included)
        self._unreachable.update(client for client, why in excluded.items() if why in get_args(TransferFault))
        self._rounds += 1

    def favoured(self, clients: Collection[str]) -> list[str]:
        if self._rounds + 1 < self._settings.first_round:
            return []
        return self._ranking.lowest(self._settings.count, set(clients) - self._unreachable)
