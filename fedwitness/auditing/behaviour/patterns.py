"""Gathers what a check sees round by round, so that a client gets one finding for each pattern."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fedwitness.chaincode.records import in_node_order

from ..findings import Place


@dataclass
class Pattern:
    """It shows in `least` of a client's rounds or more, and in more than a `share` of them."""

    least: int = 1
    share: float = 0.0
    _rounds: Counter[str] = field(default_factory=Counter)
    _hits: Counter[str] = field(default_factory=Counter)
    _first: dict[str, tuple[Place, str]] = field(default_factory=dict)

    def see(self, client: str, place: Place, evidence: str | None) -> None:
        self._rounds[client] += 1
        if evidence:
            self._hits[client] += 1
            self._first.setdefault(client, (place, evidence))

    def found(self) -> Iterator[tuple[Place, str, str]]:
        """Each client's first round with the pattern, and the message."""
        for client in in_node_order(self._first):
            hits, rounds, (place, evidence) = self._hits[client], self._rounds[client], self._first[client]
            if hits >= self.least and hits > self.share * rounds:
                often = f"This shows in {hits} of the {rounds} rounds checked."
                yield place, client, f"In round {place.round_id}, {evidence}. {often}"
