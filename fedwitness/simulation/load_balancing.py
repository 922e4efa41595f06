"""Evens out a round's training over the workers, since a random cohort seldom falls evenly on them."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass


@dataclass(frozen=True)
class LoadBalancer:
    """Every worker comes to the same deal. A client's home serves its model, wherever that was trained."""

    workers: int
    homes: Mapping[str, int]
    samples: Mapping[str, int]
    #: The clients that leave nothing in a process from one round to the next.
    movable: Set[str]

    def deal(self, cohort: Sequence[str]) -> list[list[str]]:
        hands: list[list[str]] = [[] for _ in range(self.workers)]
        for client in cohort:
            if client in self.homes:
                hands[self.homes[client]].append(client)
        loads = [sum(self.samples[client] for client in hand) for hand in hands]
        while True:
            most, least = loads.index(max(loads)), loads.index(min(loads))
            gap = loads[most] - loads[least]
            helpful = [client for client in hands[most] if client in self.movable and 0 < self.samples[client] < gap]
            if not helpful:
                return hands
            moved = min(helpful, key=lambda client: abs(gap - 2 * self.samples[client]))
            hands[most].remove(moved)
            hands[least].append(moved)
            loads[most] -= self.samples[moved]
            loads[least] += self.samples[moved]
