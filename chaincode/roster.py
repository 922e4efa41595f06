"""Tracks a task's members, and samples a round's clients and witnesses. The server and the audit share this."""

import hashlib
import heapq
from collections.abc import Iterable
from functools import partial

from . import records


class Roster:
    """A task's current clients, and every key that it has pinned, after `changes` admissions and removals."""

    def __init__(self, task: records.Task) -> None:
        self.changes = 0
        self.clients = {member.node_id: member.public_key for member in task.members}
        self.pinned_keys = {task.node_id: task.public_key, **self.clients}
        #: Each client's place in the order of admission, which never changes. It decides the client's group.
        self.places = {client: place for place, client in enumerate(self.clients)}

    def change(self, change: records.MembershipChange) -> None:
        """Apply the next admission or removal."""
        if isinstance(change, records.Admission):
            member = change.member
            self.clients[member.node_id] = self.pinned_keys[member.node_id] = member.public_key
            self.places.setdefault(member.node_id, len(self.places))
        elif isinstance(change, records.Removal):
            del self.clients[change.member_id]
        self.changes = change.sequence


def ticket(seed: str, round_id: int, node_id: str) -> bytes:
    """Return a client's sort key for sampling a round: the SHA-256 of `seed/round/node`."""
    return hashlib.sha256(f"{seed}/{round_id}/{node_id}".encode()).digest()


def lowest_tickets(clients: Iterable[str], size: int, seed: str, round_id: int) -> list[str]:
    """Sample the `size` clients with the lowest `ticket`. This is the rule `uniform`, which anyone can recompute."""
    return records.in_node_order(heapq.nsmallest(size, clients, key=partial(ticket, seed, round_id)))


def witnesses_of(task: records.Task, clients: Iterable[str], round_id: int, holder: str) -> list[str]:
    """Draw the witnesses for a file of `holder`, from the task's clients as they were when the round opened."""
    others = (client for client in clients if client != holder)
    return lowest_tickets(others, task.witnesses, f"{task.cohort_rule.seed}/witnesses/{holder}", round_id)
