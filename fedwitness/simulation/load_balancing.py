"""Evens out a round's training over the workers, since a random cohort seldom falls evenly on them."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass


@dataclass(frozen=True)
class LoadBalancer:
    """Assigns clients to workers, alike in every process. A client's home serves its model, wherever it trained."""

    workers: int
    homes: Mapping[str, int]
    samples: Mapping[str, int]
    #: The clients that leave nothing in a process from one round to the next.
    movable: Set[str]

    def assign(self, cohort: Sequence[str]) -> list[list[str]]:
        assignments: list[list[str]] = [[] for _ in range(self.workers)]
        for client in cohort:
            if client in self.homes:
                assignments[self.homes[client]].append(client)
        loads = [sum(self.samples[client] for client in assigned) for assigned in assignments]
        while True:
            most, least = loads.index(max(loads)), loads.index(min(loads))
            gap = loads[most] - loads[least]
            helpful = [
                client for client in assignments[most] if client in self.movable and 0 < self.samples[client] < gap
            ]
            if not helpful:
                return assignments
            moved = min(helpful, key=lambda client: abs(gap - 2 * self.samples[client]))
            assignments[most].remove(moved)
            assignments[least].append(moved)
            loads[most] -= self.samples[moved]
            loads[least] += self.samples[moved]
