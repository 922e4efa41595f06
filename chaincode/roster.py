"""Who belongs to a task, and who is drawn for a round. The server and the audit share this."""

import hashlib
import heapq
from collections.abc import Iterable
from functools import partial

from . import records


class Roster:
    def __init__(self, task: records.Task) -> None:
        self.changes = 0
        self.clients = {member.node_id: member.public_key for member in task.members}
        self.pinned_keys = {task.node_id: task.public_key, **self.clients}

    def change(self, change: records.MembershipChange) -> None:
        if isinstance(change, records.Admission):
            member = change.member
            self.clients[member.node_id] = self.pinned_keys[member.node_id] = member.public_key
        elif isinstance(change, records.Removal):
            del self.clients[change.member_id]
        self.changes = change.sequence


def ticket(seed: str, round_id: int, node_id: str) -> bytes:
    return hashlib.sha256(f"{seed}/{round_id}/{node_id}".encode()).digest()


def lowest_tickets(clients: Iterable[str], size: int, seed: str, round_id: int) -> list[str]:
    """The rule `uniform`: the lowest SHA-256 of `seed/round/node`, which anyone can work out again."""
    return records.in_node_order(heapq.nsmallest(size, clients, key=partial(ticket, seed, round_id)))
