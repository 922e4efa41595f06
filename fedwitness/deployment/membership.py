"""Decides who is in a deployed task: the server answers clients' calls, and follows the owner's register."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import filterfalse
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.algorithms.secure.steps import group_of
from fedwitness.fl_nodes.exchange.routes import Body
from fedwitness.fl_nodes.nodes.runtime import ServerRuntime
from fedwitness.fl_nodes.nodes.server import Server
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.ledger_gateway.client import GatewayClient
from fedwitness.network.consortium import SERVER

from ..runs.results import first_few
from .calls import DONE, HERE, LEAVING, REMOVED, TOO_LATE, WANTED
from .floor import advice_for_server, mismatch
from .key_changes import record_key_changes
from .owner import Owner
from .removed_gateways import GATEWAY
from .runtime import Deployed
from .status import Status

LOOK_SECONDS = 0.2

_HERE = re.compile(rf"{HERE}(?:/([0-9]{{1,4}}))?")
_GATEWAY = re.compile(rf"{GATEWAY}/([0-9a-f]{{66}})")


class Registry:
    """Answers clients' calls. One goes on the ledger only once it has called and accepts the task's `terms`.

    Otherwise every round would wait for it in vain.
    """

    def __init__(self, owner: Owner, status: Status, served: Path, terms: records.SecureAggregation | None) -> None:
        self._owner = owner
        self._status = status
        self._terms = terms
        self._callers: dict[str, str] = {}
        #: Members that have said that they cannot take part, until they call again.
        self.away: set[str] = set()
        self._served = served
        served.mkdir(exist_ok=True)
        self.server: Server | None = None
        self._recording = threading.Lock()

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        if not self.server or self._owner.keys.is_retired(caller.public_key):
            return None
        return self.server.file_for(sha256, caller)

    def answer(self, path: str, caller: Identity) -> Body | None:
        if caller.unit != "client" or self._owner.keys.is_retired(caller.public_key):
            return None
        if found := _GATEWAY.fullmatch(path):
            return 1, iter([REMOVED if self._owner.keys.is_retired(found[1]) else WANTED])
        if path == DONE:
            return 1, self._done(caller.node_id)
        if path == LEAVING:
            self.set_aside(caller.node_id, "its config does not fit the task or it has withdrawn, as its own log says")
            return 1, iter([WANTED])
        if found := _HERE.fullmatch(path):
            return 1, iter([self._here(caller, None if found[1] is None else int(found[1]))])
        return None

    def waiting(self, known: Collection[str] = ()) -> list[records.Member]:
        """Return the callers that can be admitted, but for those in `known`."""
        callers = dict(self._callers)
        names = (
            n for n in records.in_node_order(callers) if n not in known and not self._owner.keys.is_retired(callers[n])
        )
        return [records.Member(node_id=n, public_key=callers[n]) for n in names if not self._owner.is_removed(n)]

    def record_key_changes(self) -> None:
        """Put the owner's new changes of keys on the ledger. Call it only while the server waits for its clients.

        They count at once, also within a round. Written at any other time, one could collide with a global record.
        """
        if server := self.server:
            with self._recording:
                record_key_changes(self._owner.keys, server.view, server.node.gateway, self._status.log)

    def has_served(self, clients: Collection[str]) -> bool:
        self.record_key_changes()
        return all((self._served / client).exists() or self.is_gone(client) for client in clients)

    def is_gone(self, client: str) -> bool:
        return client in self.away or self._owner.is_removed(client) or self._is_long_without_key(client)

    def _is_long_without_key(self, client: str) -> bool:
        """Whether its key is revoked, and a whole round has since waited in vain for a new one."""
        if not (change := self._owner.keys.latest(client)) or change.certificate:
            return False
        recorded = self.server and self.server.view.roster.retired.get(change.old_key)
        return not self.server or bool(recorded and self._status.round_id > (recorded.last_round or 0) + 1)

    def _here(self, caller: Identity, floor: int | None) -> bytes:
        client = caller.node_id
        is_member = bool(self.server and client in self.server.view.roster.clients)
        if self._owner.is_removed(client):
            return REMOVED
        if self._status.state == "finished" and not is_member:
            return TOO_LATE
        if floor is None and self._terms:
            answer, why = WANTED, "its release has no secure aggregation. It needs fedwitness 0.3.0 or later"
        elif floor and (refused := mismatch(floor, self._terms)):
            answer, why = refused, advice_for_server(floor, self._terms)
        else:
            self._callers[client] = caller.public_key
            self.away.discard(client)
            (self._served / client).unlink(missing_ok=True)  # It may have said so of the task before.
            self._status.log_change(client, f"{client} has called")
            return WANTED
        self.set_aside(client, why)
        return answer

    def set_aside(self, client: str, why: str) -> None:
        self._callers.pop(client, None)
        self.away.add(client)
        self._status.log_change(
            client, f"{client} cannot take part: {why}. It is not counted or awaited until it returns."
        )

    def _done(self, client: str) -> Iterator[bytes]:
        yield WANTED
        (self._served / client).touch()  # Only now, since the server ends when the last is done.


class DeployedServer(Deployed, ServerRuntime):
    """Admits and removes clients between the rounds, as the owner's register says."""

    recheck_seconds = 1.0

    def __init__(self, owner: Owner, registry: Registry, gateway: GatewayClient, status: Status, scored: int) -> None:
        self.scored = scored
        self._owner = owner
        self._registry = registry
        self._gateway = gateway
        self._status = status

    def is_worth_awaiting(self, client: str) -> bool:
        self._registry.record_key_changes()  # The client may be back with a new key.
        return not self._registry.is_gone(client) or self._is_needed_to_begin(client)

    def _is_needed_to_begin(self, client: str) -> bool:
        """Whether round 1 would be lost without this member, which has left but may put its config right."""
        server = self._registry.server
        if self._status.round_id or not server or self._owner.is_removed(client):
            return False
        return len(self._registry.waiting()) < server.task.min_clients

    def awaiting(self, step: str, missing: Callable[[], Iterable[str]], round_id: int) -> AbstractContextManager[None]:
        return self._status.awaiting(
            step, lambda: filterfalse(self._registry.is_gone, missing()), round_id, clock=self._gateway.clock
        )

    def before_closing(self, view: TaskView) -> None:
        """Write the changes of members, and wait until the next round can have enough clients.

        Only the server writes them, so they cannot race with each other or with the closing of a round.
        """
        task, roster, status = view.task, view.roster, self._status
        while True:
            self._registry.record_key_changes()
            for client in list(filter(self._owner.is_removed, roster.clients)):
                self._change(view, "nodeRemove", client, member_id=client)
            for member in self._registry.waiting(roster.pinned_keys):
                if has_room(task, roster):
                    self._change(view, "nodeAdmit", member.node_id, member=member.model_dump())
                else:
                    full = f"{member.node_id} must wait, since a sum holds at most {records.MAX_SUMMED} clients"
                    status.log_change(f"room for {member.node_id}", full)
            stranded = stranded_clients(task, roster)
            if task.secure and task.secure.groups > 1:
                status.log_change("stranded clients", _describe_stranded(stranded, task.secure, roster))
            unable = self._registry.away | {client for client, key in roster.clients.items() if key == records.NO_KEY}
            usable = len(roster.clients.keys() - stranded - unable)
            if usable >= task.min_clients or status.round_id >= task.rounds or self.has_withdrawal():
                status.set_trouble("members", None)
                status.set_state("training")
                return
            count = usable if task.secure and task.secure.groups > 1 else len(roster.clients.keys() - unable)
            status.set_state("awaiting clients", f"It has {count} of {task.min_clients}. Admit another to go on.")
            if away := records.in_node_order(roster.clients.keys() & unable):
                status.set_trouble("members", f"the rounds are stalled by {first_few(away)} (cannot take part)")
            time.sleep(LOOK_SECONDS)

    def _change(self, view: TaskView, method: str, client: str, **fields: Any) -> None:
        self._gateway.submit(
            method, {"task_id": view.task_id, "node_id": SERVER, "sequence": view.roster.changes + 1} | fields
        )
        view.refresh_roster(self._gateway)
        self._status.log(f"{method} of {client}, from the next round on")


def first_members(task: records.Task) -> list[records.Member]:
    """Return as many of the task's members as its sums can hold."""
    if task.secure and task.cohort_rule.size > records.MAX_SUMMED:
        return task.members[: task.secure.groups * records.MAX_SUMMED]
    return task.members


def has_room(task: records.Task, roster: Roster) -> bool:
    """Whether every sum stays within its limit if one more client is admitted."""
    if not task.secure or task.cohort_rule.size <= records.MAX_SUMMED:
        return True
    return _group_sizes(task.secure, roster)[_next_group(task.secure, roster)] < records.MAX_SUMMED


def stranded_clients(task: records.Task, roster: Roster) -> list[str]:
    """Return the members whose group has too few members for a sum."""
    if not (terms := task.secure):
        return []
    sizes = _group_sizes(terms, roster)
    return [client for client in roster.clients if sizes[group_of(client, roster.places, terms)] < terms.min_clients]


def _group_sizes(terms: records.SecureAggregation, roster: Roster) -> Counter[int]:
    return Counter(group_of(client, roster.places, terms) for client in roster.clients)


def _next_group(terms: records.SecureAggregation, roster: Roster) -> int:
    return group_of("", {"": len(roster.places)}, terms)


def _describe_stranded(stranded: list[str], terms: records.SecureAggregation, roster: Roster) -> str | None:
    if not stranded:
        return None
    names = ", ".join(f"{client} (group {group_of(client, roster.places, terms)})" for client in stranded[:10])
    return (
        f"it cannot use the updates of {names}, since a group needs {terms.min_clients} members. "
        f"New clients fill the groups in turn, and the next goes to group {_next_group(terms, roster)}"
    )
