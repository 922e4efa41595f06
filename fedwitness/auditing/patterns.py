"""Counts a pattern over the rounds, so that a client gets one finding for it."""

from collections import Counter
from dataclasses import dataclass, field

from fedwitness.chaincode.records import in_node_order

from .findings import Finding, Location


@dataclass
class Pattern:
    """A client is suspected if this shows in at least `least` of its rounds, and in more than a `share` of them."""

    code: str
    least: int = 1
    share: float = 0.0
    _rounds: Counter[str] = field(default_factory=Counter)
    _hits: Counter[str] = field(default_factory=Counter)
    _first: dict[str, tuple[Location, str]] = field(default_factory=dict)

    def add(self, client: str, at: Location, evidence: str | None) -> None:
        """Count one of the client's rounds. `evidence` is None if the pattern did not show in it."""
        self._rounds[client] += 1
        if evidence:
            self._hits[client] += 1
            self._first.setdefault(client, (at, evidence))

    def suspicions(self) -> list[Finding]:
        """Return one finding for each suspected client, at its first round with the pattern."""
        found = []
        for client in in_node_order(self._first):
            hits, rounds, (at, evidence) = self._hits[client], self._rounds[client], self._first[client]
            if hits >= self.least and hits > self.share * rounds:
                often = f"This shows in {hits} of the {rounds} rounds checked."
                found.append(at.suspicion(self.code, client, f"In round {at.round_id}, {evidence}. {often}"))
        return found
