"""Finds the clients that teach the model one class. NLAFL drops them, and `upsample` asks them more often."""

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from fedwitness.chaincode.records import MAX_MEMBERS, TransferFault, in_node_order
from fedwitness.chaincode.roster import ticket

from ..data.samples import DataSet, Samples
from ..objectives.metrics import target_halves
from ..selection.base import SelectionContext
from .base import CannotRun, Defense
from .contexts import ObserveContext, TaskSize

# Rounds of watching before the first choice, by whether single updates are seen.
USUAL_WATCH = {True: 15, False: 30}


class Ranking:
    """Ranks clients by their mean observation, the lowest first. `totals` holds each one's sum and count."""

    def __init__(self, totals: dict[str, tuple[float, int]]) -> None:
        self._totals = totals

    def observe(self, client: str, value: float | None, less: float | None = 0.0) -> None:
        if value is not None and less is not None and math.isfinite(value - less):
            total, count = self._totals.get(client, (0.0, 0))
            self._totals[client] = total + (value - less), count + 1

    def lowest(self, count: int, among: Iterable[str]) -> list[str]:
        """Return the first `count`, in node order. A client that was never observed is never chosen."""
        observed = in_node_order(client for client in among if client in self._totals)
        return in_node_order(heapq.nsmallest(count, observed, key=lambda c: self._totals[c][0] / self._totals[c][1]))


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

    def check_task(self, size: TaskSize) -> None:
        if self.factor * self.count >= size.clients:
            raise CannotRun(f"count times factor must be less than clients.count, which is {size.clients}")
        if size.clients_per_round == size.clients:
            raise CannotRun("it changes who is drawn, and every client is. Set clients.per_round")
        if size.rounds < self.first_round:
            raise CannotRun(f"it would first act in round {self.first_round}, and the run ends before. Lower watch")

    def server_samples(self, data: DataSet) -> Samples:
        return target_halves(data, self.target)[1]

    def on_round_closed(self, context: ObserveContext) -> None:
        state = context.state
        before, state["loss"] = state.get("loss"), context.evaluate(context.model).loss
        ranking = Ranking(state.setdefault("ranking", {}))
        for client, load in context.local_models.items():
            ranking.observe(client, context.evaluate(load()).loss if self.sees == "each" else state["loss"], before)
        lost = {client for client, why in context.excluded.items() if why in get_args(TransferFault)}
        state["unreachable"] = state.get("unreachable", set()).difference(context.local_models) | lost
        state["rounds"] = state.get("rounds", 0) + 1

    def favoured_clients(self, clients: Sequence[str], state: dict[Any, Any]) -> list[str]:
        if state.get("rounds", 0) + 1 < self.first_round:
            return []
        return Ranking(state["ranking"]).lowest(self.count, set(clients) - state["unreachable"])

    def draw_cohort(self, clients: list[str], size: int, context: SelectionContext) -> list[str]:
        return self.draw(clients, context.favoured[: self.count], size, context.seed, context.round_id)

    def draw(self, clients: Collection[str], favoured: Sequence[str], size: int, seed: str, round_id: int) -> list[str]:
        """Draw without replacement, by the keys of Efraimidis and Spirakis. With nobody favoured, it is `uniform`."""
        chosen, total = set(favoured), len(clients)
        others = (total - self.factor * len(chosen)) / (total - len(chosen)) if len(chosen) < total else 0

        def key(client: str) -> tuple[float, bytes]:
            drawn, weight = ticket(seed, round_id, client), self.factor if client in chosen else others
            return -math.log1p(-(int.from_bytes(drawn) >> 203) / 2**53) / weight if weight > 0 else math.inf, drawn

        return in_node_order(heapq.nsmallest(size, clients, key=key))
