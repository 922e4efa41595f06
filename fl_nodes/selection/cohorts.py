"""Who is asked to train in a round. The server and the audit both run this."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedwitness.chaincode.records import LocalModel, Task, in_node_order
from fedwitness.chaincode.roster import Roster, lowest_tickets

from ..defenses.pipeline import RuleFailed
from ..defenses.upsample import Upsample
from ..randomness import generator, seed_libraries


@dataclass(frozen=True)
class SelectionContext:
    """All that a selector may read. `last_round` holds the records that the round before included."""

    round_id: int
    seed: str
    rng: np.random.Generator
    state: dict[Any, Any]
    last_round: list[dict[str, Any]]


# (the clients in node order, clients.per_round, context) -> the cohort
Selector = Callable[[list[str], int, SelectionContext], Iterable[str]]


@dataclass(frozen=True)
class Uniform:
    """Clients drawn evenly and without replacement, anew in each round."""

    def __call__(self, clients: list[str], size: int, context: SelectionContext) -> list[str]:
        return lowest_tickets(clients, size, context.seed, context.round_id)


SELECTORS = {"uniform": Uniform}


class Selection:
    def __init__(self, task: Task, selector: Selector, upsample: Upsample | None = None) -> None:
        self._rule = task.cohort_rule
        self._selector = selector
        self.upsample = upsample
        self._state: dict[Any, Any] = {}
        self._last_drawn = 0
        self._before_last_draw: list[dict[Any, Any]] | None = None

    @property
    def remembered(self) -> list[dict[Any, Any]]:
        return [self._state, getattr(self._selector, "__dict__", {})]

    def draw(
        self, roster: Roster, round_id: int, included: Sequence[LocalModel], favoured: Sequence[str] = ()
    ) -> list[str]:
        """A round may be drawn again, once its members have changed. The first draw then leaves no trace."""
        seed, name = self._rule.seed, self._rule.name
        if not roster.clients:
            return []
        if self.upsample:
            return self.upsample.draw(roster.clients, favoured, self._rule.size, seed, round_id)
        seed_libraries(generator(seed, round_id, "libraries", "selector"))
        rng, last_round = (
            generator(seed, round_id, "rule", "selector"),
            [record.model_dump() for record in included],
        )
        self._go_to_start_of(round_id)
        try:
            context = SelectionContext(round_id, seed, rng, self._state, last_round)
            cohort = [str(client) for client in self._selector(in_node_order(roster.clients), self._rule.size, context)]
        except (Exception, SystemExit) as error:
            raise RuleFailed(f"{name} failed in round {round_id}: {type(error).__name__}: {error}") from error
        if not cohort or len(roster.clients.keys() & cohort) != len(cohort):
            raise RuleFailed(f"{name} must choose one or more clients, each once; it chose {cohort!r:.100}")
        return in_node_order(cohort)

    def _go_to_start_of(self, round_id: int) -> None:
        if round_id == self._last_drawn:
            if self._before_last_draw is None:
                raise RuleFailed(
                    f"the members changed as round {round_id} opened, so {self._rule.name} must draw again, "
                    "but it keeps something that copy.deepcopy cannot put back. Start the server again."
                )
            for part, values in zip(self.remembered, self._before_last_draw, strict=True):
                part.clear()
                part.update(values)
        self._last_drawn = round_id
        try:
            self._before_last_draw = copy.deepcopy(self.remembered, {id(self._selector): self._selector})
        except Exception:  # A generator, say. Only a second draw needs the copy.
            self._before_last_draw = None
