"""Runs a task's selector, and checks what it returns."""

from collections.abc import Sequence
from typing import Any

from fedwitness.chaincode.records import CohortRule, LocalModel, in_node_order

from ..defenses.base import RuleFailed, blaming_rule
from ..parts import CannotRewind, Parts, Rewind, attributes_of
from ..randomness import generator, seed_libraries
from .base import SelectionContext, Selector


class ClientSampler:
    """Holds the selector's state from round to round. `selector` may be a method of a defence."""

    def __init__(self, rule: CohortRule, selector: Selector) -> None:
        self._rule = rule
        self._selector = selector
        self._state: dict[Any, Any] = {}
        owner = getattr(selector, "__self__", selector)
        self.parts: Parts = {"selector.state": self._state, "selector.attributes": attributes_of(owner)}
        self._rewind = Rewind(owner, self.parts)

    def sample(
        self, round_id: int, members: Sequence[str], included: Sequence[LocalModel], favoured: Sequence[str] = ()
    ) -> list[str]:
        """Draw a round's cohort from `members`, which are in node order. A second draw replaces the first."""
        seed, name, clients = self._rule.seed, self._rule.name, set(members)
        if not members:
            return []
        try:
            self._rewind.to_start_of(round_id)
        except CannotRewind:
            raise RuleFailed(
                f"the members changed as round {round_id} opened, so {name} must draw again, "
                "but it keeps something that copy.deepcopy cannot put back. Start the server again."
            ) from None
        seed_libraries(generator(seed, round_id, "libraries", "selector"))
        context = SelectionContext(
            round_id,
            seed,
            generator(seed, round_id, "rule", "selector"),
            self._state,
            [record.model_dump() for record in included],
            [client for client in dict.fromkeys(favoured) if client in clients],
        )
        with blaming_rule(name, round_id):
            cohort = [str(client) for client in self._selector(list(members), self._rule.size, context)]
        if not cohort or len(clients.intersection(cohort)) != len(cohort):
            raise RuleFailed(f"{name} must choose one or more clients, each once; it chose {cohort!r:.100}")
        return in_node_order(cohort)
