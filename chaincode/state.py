"""The key-value interface that the contract needs from a ledger, and the layout of one task's keys."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

from pydantic_core import from_json

from .identity import Identity
from .refusal import Refusal

Parts = tuple[str | int, ...]


class State(Protocol):
    """A ledger's key-value state.

    As on Fabric, a transaction does not see its own writes, and only a query may scan.
    """

    def get(self, key: str) -> bytes | None: ...

    def prefetch(self, keys: list[str]) -> None:
        """Announce keys that are about to be read, so that a remote state can fetch them in one round trip."""

    def put(self, key: str, value: bytes) -> None: ...

    def scan(self, start: str, end: str) -> Iterator[tuple[str, bytes]]:
        """Yield the keys from `start` up to but not including `end`, in order, with their values."""

    def get_private(self, key: str) -> bytes | None: ...

    def put_private(self, key: str, value: bytes) -> None: ...


def membership_keys(node_id: str) -> list[Parts]:
    """Return the keys that `TaskState.require_member` reads."""
    return [("rules",), ("member", node_id), ("removed", node_id)]


class TaskState:
    """Reads and writes one task's keys. A client's transaction reads only small ones.

    Each is written once, but for `member`, `retired`, `moves` and `organisation` when a key or an address changes.

    task                  the signed task
    rules                 the parts of it that transactions need
    change/N              a signed admission, removal or change of key
    member/NODE           its pinned key
    retired/KEY           the name that had this key, and the key that took its place
    leaving/NODE          a removal that waits for the next round
    removed/NODE          a removal in force
    join/NODE             the signed join
    moves/NODE            how often it has given its address anew
    commitment/NODE/SHA   the first round and the sample count of a later commitment
    committed/NODE/R      set if one counts from round R
    round/R               the digest of the global model that opened round R
    seat/R/NODE           set for each client in the cohort of round R
    record/R/NODE         a signed model record, key or decline
    phase/R/G/S/NODE      a signed request or reply, in step S of group G
    result/R/G            the id of the record that ended group G's steps
    call/R/NODE           the server's signed call for witnesses of that client's file
    report/R/NODE/WITNESS a witness's signed report on it
    scoring/R/request     the server's signed request for a score
    score/R/NODE          a silo's signed reply to it
    finish                the signed finish
    withdrawal/N          a signed withdrawal
    withdrawn/NODE        set once it has withdrawn
    next                  the id of the task that follows
    tx/ID                 a transaction that was applied
    organisation/NODE     on Fabric, the MSP that it last gave its address through
    address/NODE          private data: the address that it joined with
    address/NODE/N        private data: the address after its Nth move
    """

    def __init__(self, state: State, task_id: str) -> None:
        self._state = state
        self.task_id = task_id

    def of(self, task_id: str) -> "TaskState":
        """Return the keys of another task in the same state."""
        return TaskState(self._state, task_id)

    def key(self, *parts: str | int) -> str:
        return "/".join([self.task_id, *[f"{p:08d}" if isinstance(p, int) else p for p in parts]])

    def get(self, *parts: str | int) -> Any:
        return _decode(self._state.get(self.key(*parts)))

    def prefetch(self, *keys: Parts) -> None:
        self._state.prefetch([self.key(*parts) for parts in keys])

    def put(self, *parts: str | int, value: Any) -> None:
        self._state.put(self.key(*parts), _encode(value))

    def scan(self, *parts: str | int, after: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the keys under the prefix `parts` that sort after the key `after`, with their values."""
        prefix = self.key(*parts) + "/"
        # "!" sorts before, and "~" after, every character that a key may hold.
        for key, value in self._state.scan(max(prefix, after + "!"), prefix + "~"):
            yield key, _decode(value)

    def get_address(self, node_id: str) -> Any:
        moves = self.moves_of(node_id)
        return _decode(self._state.get_private(self.key("address", node_id, *[moves] * bool(moves))))

    def moves_of(self, node_id: str) -> int:
        return int(self.get("moves", node_id) or 0)

    def put_private(self, *parts: str | int, value: Any) -> None:
        self._state.put_private(self.key(*parts), _encode(value))

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The parts of the task that transactions need. Raises `Refusal` if there is no such task."""
        rules: dict[str, Any] | None = self.get("rules")
        if rules is None:
            raise Refusal("no-task", f"there is no task {self.task_id}")
        return rules

    def require_pinned(self, node: Identity) -> None:
        """Require that the node was admitted with this key, even if it has been removed since."""
        owner = self.rules["owner"]
        member = self.get("member", node.node_id)
        if member is None or member["public_key"] != node.public_key:
            if self.get("retired", node.public_key):
                raise Refusal("retired-key", f"{owner} has retired this key of {node.node_id!r}")
            raise Refusal("not-a-member", f"{owner} has not admitted {node.node_id!r} with this key")

    def require_member(self, node: Identity) -> None:
        """Require that the node was admitted with this key, and has not been removed."""
        self.require_pinned(node)
        if self.get("removed", node.node_id):
            raise Refusal("not-a-member", f"{node.node_id} was removed from task {self.task_id}")

    def require_owner(self, node_id: str) -> None:
        if node_id != self.rules["owner"]:
            raise Refusal("not-the-owner", f"only {self.rules['owner']} may do this, not {node_id}")

    def require_joined(self, node_id: str) -> dict[str, Any]:
        """Require that the node has joined, and return the fields of its join."""
        join = self.get("join", node_id)
        if join is None:
            raise Refusal("not-joined", f"{node_id} has not called nodeJoin")
        fields: dict[str, Any] = join["fields"]
        return fields

    def require_allowed_samples(self, node_id: str, num_samples: int) -> None:
        if num_samples > (most := self.rules["max_samples"]):
            raise Refusal("too-many-samples", f"{node_id} claims {num_samples} samples; the task allows {most}")

    def require_secure(self) -> dict[str, Any]:
        """Require that the task has secure aggregation, and return its terms."""
        secure: dict[str, Any] | None = self.rules.get("secure")
        if secure is None:
            raise Refusal("malformed", f"task {self.task_id} has no secure aggregation")
        return secure

    def require_unfinished(self) -> None:
        if self.get("finish") is not None:
            raise Refusal("finished", f"task {self.task_id} has finished")


def _encode(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def _decode(value: bytes | None) -> Any:
    return None if value is None else from_json(value)
