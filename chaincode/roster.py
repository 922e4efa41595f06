"""Tracks a task's members, and samples a round's clients and witnesses. The server and the audit share this."""

import hashlib
import heapq
from collections.abc import Iterable
from functools import partial

from . import records


class Roster:
    """A task's current clients, and the key of each that it ever had, after `changes` changes of membership."""

    def __init__(self, task: records.Task) -> None:
        self.changes = 0
        self.clients = {member.node_id: member.public_key for member in task.members}
        self.pinned_keys = {task.node_id: task.public_key, **self.clients}
        #: Each client's place in the order of admission, which never changes. It decides the client's group.
        self.places = {client: place for place, client in enumerate(self.clients)}
        #: The latest change that retired each key.
        self.retired: dict[str, records.KeyChange] = {}
        self._owner_key = task.public_key
        self._last_keys = dict(self.clients)
        # (name, key) -> the last round that it may have signed for, for keys that were pinned and are no longer.
        self._last_rounds: dict[tuple[str, str], int] = {}
        # New key -> the key that it took over from, where both signed that they have one holder.
        self._consents: dict[str, str] = {}

    def change(self, change: records.MembershipChange) -> None:
        """Apply the next change of membership."""
        if isinstance(change, records.Admission):
            member = change.member
            self.clients[member.node_id] = self.pinned_keys[member.node_id] = member.public_key
            self._last_keys[member.node_id] = member.public_key
            self.places.setdefault(member.node_id, len(self.places))
        elif isinstance(change, records.Removal):
            del self.clients[change.member_id]
        elif isinstance(change, records.KeyChange):
            self._change_key(change)
        self.changes = change.sequence

    def may_sign(self, node_id: str, public_key: str, round_id: int) -> bool:
        """Whether this key is pinned for the node, or was in that round. 0 stands for a record of no round."""
        return self.pinned_keys.get(node_id) == public_key or round_id <= self._last_rounds.get(
            (node_id, public_key), -1
        )

    def keys_of_holder(self, public_key: str) -> list[str]:
        """Return this key, and each earlier one from which its holder has reached it by consent."""
        keys = [public_key]
        while (earlier := self._consents.get(keys[-1])) and earlier not in keys:
            keys.append(earlier)
        return keys

    def _change_key(self, change: records.KeyChange) -> None:
        name, old = change.member_id, change.old_key
        if change.new_key and old not in self.retired and change.has_consent(self._owner_key):
            self._consents[change.new_key] = old
        self.retired[old] = change
        if change.role == "client" and self._last_keys.get(name) == old:
            self._last_rounds.setdefault((name, old), change.last_round or 0)
            self._last_keys[name] = change.new_key or old
            self.pinned_keys[name] = change.new_key or records.NO_KEY
            if name in self.clients:
                self.clients[name] = self.pinned_keys[name]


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
