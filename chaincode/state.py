"""The little that the contract asks of a ledger, and how it lays out one task's keys."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

from .envelope import Identity
from .refusal import Refusal

Parts = tuple[str | int, ...]


class State(Protocol):
    """As on Fabric, a transaction does not see its own writes, and only a query may scan."""

    def get(self, key: str) -> bytes | None: ...

    def prefetch(self, keys: list[str]) -> None:
        """These keys are about to be read. Where each read is a round trip, make them in one."""

    def put(self, key: str, value: bytes) -> None: ...

    def scan(self, start: str, end: str) -> Iterator[tuple[str, bytes]]:
        """The keys from `start` up to but not including `end`, in order."""

    def get_private(self, key: str) -> bytes | None: ...

    def put_private(self, key: str, value: bytes) -> None: ...


def membership_keys(node_id: str) -> list[Parts]:
    """What `TaskState.require_member` reads."""
    return [("rules",), ("member", node_id), ("removed", node_id)]


class TaskState:
    """One task's keys. Each is written once, and a client's transaction reads only small ones.

    task                  the signed task
    rules                 the parts of it that transactions need
    change/N              a signed admission or removal
    member/NODE           its pinned key
    leaving/NODE          a removal that waits for the next round
    removed/NODE          a removal in force
    join/NODE             the signed join
    round/R               the digest of the global model that opened round R
    seat/R/NODE           a place in the cohort of round R
    record/R/NODE         a signed model record or decline
    finish                the signed end
    tx/ID                 a transaction that was applied
    organisation/NODE     on Fabric, the MSP that it joined through
    address/NODE          private data
    """

    def __init__(self, state: State, task_id: str) -> None:
        self._state = state
        self.task_id = task_id

    def of(self, task_id: str) -> "TaskState":
        return TaskState(self._state, task_id)

    def key(self, *parts: str | int) -> str:
        return "/".join([self.task_id, *(f"{p:08d}" if isinstance(p, int) else p for p in parts)])

    def get(self, *parts: str | int) -> Any:
        return _decode(self._state.get(self.key(*parts)))

    def prefetch(self, *keys: Parts) -> None:
        self._state.prefetch([self.key(*parts) for parts in keys])

    def put(self, *parts: str | int, value: Any) -> None:
        self._state.put(self.key(*parts), _encode(value))

    def scan(self, *parts: str | int, after: str = "") -> Iterator[tuple[str, Any]]:
        prefix = self.key(*parts) + "/"
        # "!" sorts before, and "~" after, every character that a key may hold.
        for key, value in self._state.scan(max(prefix, after + "!"), prefix + "~"):
            yield key, _decode(value)

    def get_address(self, node_id: str) -> Any:
        return _decode(self._state.get_private(self.key("address", node_id)))

    def put_address(self, node_id: str, value: Any) -> None:
        self._state.put_private(self.key("address", node_id), _encode(value))

    @cached_property
    def rules(self) -> dict[str, Any]:
        rules: dict[str, Any] | None = self.get("rules")
        if rules is None:
            raise Refusal("no-task", f"there is no task {self.task_id}")
        return rules

    def require_pinned(self, node: Identity) -> None:
        owner = self.rules["owner"]
        member = self.get("member", node.node_id)
        if member is None or member["public_key"] != node.public_key:
            raise Refusal("not-a-member", f"{owner} has not admitted {node.node_id!r} with this key")

    def require_member(self, node: Identity) -> None:
        self.require_pinned(node)
        if self.get("removed", node.node_id):
            raise Refusal("not-a-member", f"{node.node_id} was removed from task {self.task_id}")

    def require_owner(self, node_id: str) -> None:
        if node_id != self.rules["owner"]:
            raise Refusal("not-the-owner", f"only {self.rules['owner']} may do this, not {node_id}")


def _encode(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _decode(value: bytes | None) -> Any:
    return None if value is None else json.loads(value)
