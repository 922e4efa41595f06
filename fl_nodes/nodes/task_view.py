"""One task as a node sees it through a gateway that it need not trust: every record is verified."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Transaction, open_envelope
from fedwitness.chaincode.queries import MetadataQuery
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import Roster
from fedwitness.ledger_gateway.client import GatewayClient, GatewayError

from ..history import Signed

POLL_SECONDS = 30.0
_MOST_WANTED = 16

Kind = TypeVar("Kind", bound=records.Record)
Side = Literal["request", "reply"]
Call = records.WitnessCall | records.ScoreRequest


class ForgedRecord(GatewayError):
    """The gateway answered with something that the pinned key did not sign, or that was not asked for."""


class TaskView:
    """Reads a task from the ledger. Creating one waits until it exists.

    The nodes of one process share a view, and each brings its own connection.
    """

    def __init__(self, gateway: GatewayClient, task_id: str, owner_key: str) -> None:
        self._ledger_id = gateway.gateway.ledger_id
        self.task_id = task_id
        self._last_global: Transaction | None = None
        reply = self._await_task(gateway)
        created = self._open(reply["task"])
        if not isinstance(created.record, records.Task) or created.signer.public_key != owner_key:
            raise ForgedRecord(f"task {task_id} was not signed by its owner")
        self.task, self.task_tx_id = created.record, created.tx_id
        self.first_round = self.task.repairs.round_id + 1 if self.task.repairs else 1
        self.had_finished = reply["finish"] is not None
        self.roster = Roster(self.task)
        self._changes: list[Signed[records.MembershipChange]] = []
        self._changing = threading.Lock()
        #: The keys with which it has seen each node sign. A node has several if its key was replaced.
        self.keys_seen: dict[str, set[str]] = defaultdict(set)
        #: Called with each change of a key that it reads from now on.
        self.on_key_change: Callable[[records.KeyChange], None] = lambda change: None
        self._members: tuple[int, tuple[str, ...]] | None = None
        self._parent: TaskView | None = None
        self._apply_changes(reply["changes"])

    def refresh_roster(self, gateway: GatewayClient) -> None:
        changes = gateway.call("taskGet", task_id=self.task_id)["changes"]
        with self._changing:
            self._apply_changes(changes)

    def join(self, gateway: GatewayClient, num_samples: int, address: str, commitment: str | None = None) -> int | None:
        """Join the task. The salt follows from the node's key, so after a restart this is the same record again.

        A client that joined with another `commitment` commits anew. Returns the round from which that counts, if so,
        which may be past the last. A node that joined at another address gives this one.
        """
        private = {"address": address, "salt": gateway.signer.secret(f"salt {self.task_tx_id}")}
        join = records.Join(
            task_id=self.task_id,
            node_id=gateway.signer.node_id,
            task_tx_id=self.task_tx_id,
            num_samples=num_samples,
            address_sha256=records.digest_of(private),
            commitment_sha256=commitment,
        )
        from_round = None
        try:
            gateway.submit("nodeJoin", join, private)
        except Refusal as refusal:
            if refusal.reason == "no-task":
                self._await_task(gateway)  # This node's gateway lags behind the one that showed the task.
                gateway.submit("nodeJoin", join, private)
                return None
            first = refusal.reason in ("conflict", "finished") and self._join_of(gateway, join.node_id)
            if not first or not (commitment or first.record.num_samples == num_samples):
                raise
            if commitment:
                from_round = self._commit_anew(gateway, num_samples, commitment)
        self.give_address(gateway, address)
        return from_round

    def give_address(self, gateway: GatewayClient, address: str) -> None:
        """Give the address of a node that has joined anew, unless its gateway can read that very one."""
        node_id = gateway.signer.node_id
        try:
            if self.address(gateway, node_id) == address:
                return
        except Refusal as refusal:
            if refusal.reason not in ("no-right", "no-address"):  # On Fabric, it may now use another organisation.
                raise
        sequence = gateway.call("nodeGet", task_id=self.task_id, node_id=node_id).get("moves", 0) + 1
        private = {"address": address, "salt": gateway.signer.secret(f"salt {self.task_tx_id} {sequence}")}
        fields = {"task_id": self.task_id, "node_id": node_id, "sequence": sequence}
        gateway.submit("nodeMove", fields | {"address_sha256": records.digest_of(private)}, private)

    def _commit_anew(self, gateway: GatewayClient, num_samples: int, commitment: str) -> int | None:
        last = self.last_global_record(gateway)
        fields = {"task_id": self.task_id, "node_id": gateway.signer.node_id, "num_samples": num_samples}
        for round_id in range(last.round_id + 1 if last else self.first_round, self.task.rounds + 2):
            try:
                gateway.submit("nodeCommit", fields | {"from_round": round_id, "commitment_sha256": commitment})
                return round_id
            except Refusal as refusal:
                if refusal.reason == "stop-rule":  # The last round has opened.
                    return round_id
                if refusal.reason in ("conflict", "finished"):  # It has made this one before, or needs none.
                    break
                if refusal.reason != "closed-round":
                    raise
        return None

    def has_joined(self, gateway: GatewayClient, node_id: str, seconds: float) -> bool:
        """Whether that node has joined. It waits for up to one poll."""
        wait = min(max(0.0, seconds), POLL_SECONDS)
        return bool(gateway.call("nodeGet", task_id=self.task_id, node_id=node_id, wait=wait)["join"])

    def joins(self, gateway: GatewayClient) -> list[records.Record]:
        """Return the join of each node that is or was a member, and has joined."""
        found = (self._join_of(gateway, node_id) for node_id in list(self.roster.pinned_keys))
        return [signed.record for signed in found if signed]

    def has_own_join(self, gateway: GatewayClient) -> bool:
        """Whether the ledger holds a join of this very task that the caller signed. A gateway cannot forge that."""
        return self._join_of(gateway, gateway.signer.node_id, gateway.signer.identity.public_key) is not None

    def _join_of(self, gateway: GatewayClient, node_id: str, key: str | None = None) -> Signed[records.Join] | None:
        """Return the node's join of this very task, if it has one. With a `key`, only if that signed it."""
        if not (envelope := gateway.call("nodeGet", task_id=self.task_id, node_id=node_id)["join"]):
            return None
        found = self._open(envelope)
        if key not in (None, found.signer.public_key) or not isinstance(join := found.record, records.Join):
            return None
        self._learn_keys(gateway, [found])
        return self._pinned(found) if (join.node_id, join.task_tx_id) == (node_id, self.task_tx_id) else None

    def withdrawn(self, gateway: GatewayClient) -> list[str]:
        """Return the silos that have withdrawn in this task."""
        names = []
        for found in map(self._open, gateway.call("endGet", task_id=self.task_id)["withdrawals"]):
            if not (isinstance(own := found.record, records.Withdrawal) and own.member_id == own.node_id):
                own = self._from_owner(found, records.Withdrawal)
            else:
                self._learn_keys(gateway, [found])
                self._pinned(found)
            names.append(own.member_id)
        return names

    def await_finish(self, gateway: GatewayClient) -> records.Finish:
        """Wait for the record that ends the task."""
        while not (envelope := gateway.call("endGet", task_id=self.task_id, wait=POLL_SECONDS)["finish"]):
            pass
        return self._from_owner(self._open(envelope), records.Finish)

    def last_global_record(self, gateway: GatewayClient) -> records.GlobalModel | None:
        """Return the newest global record, found by doubling and halving."""
        last, step, is_growing = None, 1, True
        while step:
            round_id = (last.round_id if last else self.first_round - 1) + step
            found = self._global_record(gateway, round_id) if round_id <= self.task.rounds + 1 else None
            last, is_growing = found or last, is_growing and found is not None
            step = 2 * step if is_growing else step // 2
        return last

    def global_record(self, gateway: GatewayClient, round_id: int) -> records.GlobalModel:
        if found := self._global_record(gateway, round_id):
            return found
        raise ForgedRecord(f"the gateway left out the global record of round {round_id}")

    def await_global_record(
        self, gateway: GatewayClient, round_id: int, is_wanted: Callable[[], bool] = lambda: True
    ) -> Signed[records.GlobalModel] | None:
        """Wait for the round to open, for as long as that is wanted."""
        while is_wanted():
            if found := self._signed_global_record(gateway, round_id, min(POLL_SECONDS, gateway.timeout)):
                return found
        return None

    def members(self, changes: int | None = None) -> tuple[str, ...]:
        """Return the task's clients in node order: now, or after this many changes of membership."""
        changes = self.roster.changes if changes is None else changes
        if self._members is None or self._members[0] != changes:
            roster = Roster(self.task)
            for change in self._changes[:changes]:
                roster.change(change.record)
            self._members = changes, tuple(records.in_node_order(roster.clients))
        return self._members[1]

    def records_of(self, gateway: GatewayClient, round_id: int) -> dict[str, Signed[Any]]:
        """Return all that a round has so far, by signer and in node order."""
        found, _ = self._all(gateway, MetadataQuery(task_id=self.task_id, round_id=round_id))
        by_signer = {signed.record.node_id: signed for signed in found}
        return {node_id: by_signer[node_id] for node_id in records.in_node_order(by_signer)}

    def phases(
        self, gateway: GatewayClient, round_id: int, role: Side, group: int | None = None, step: int | None = None
    ) -> tuple[list[Signed[Any]], int]:
        """Return a secure round's requests or replies so far, in the order of their steps, and the block read up to."""
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, role=role, group=group, step=step)
        return self._all(gateway, query)

    def steps(self, gateway: GatewayClient, round_id: int) -> tuple[list[Signed[Any]], int]:
        """Return a secure round's requests and then its replies, and the block read up to."""
        requests, block = self.phases(gateway, round_id, "request")
        return requests + (self.phases(gateway, round_id, "reply")[0] if requests else []), block

    def new_phases(
        self, gateway: GatewayClient, round_id: int, role: Side, after_block: int, seconds: float, wanted: int = 1
    ) -> tuple[list[Signed[Any]], int]:
        """Wait for a secure round's requests or replies past `after_block`. Also returns the block to go on from.

        The gateway holds them back until it has as many as are `wanted`, which saves a call for each.
        """
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, role=role)
        poll = {"wait": min(seconds, POLL_SECONDS), "after_block": after_block, "at_least": min(wanted, _MOST_WANTED)}
        found, after_block = self._search(gateway, query, **poll)
        return list(map(self._pinned, found)), after_block

    def await_request(self, gateway: GatewayClient, reply: records.Reply) -> None:
        """Wait, for up to one poll, until this gateway has the request that is answered."""
        place = reply.model_dump(include={"task_id", "round_id", "group", "step"})
        self._search(gateway, MetadataQuery(**place, role="request"), wait=min(POLL_SECONDS, gateway.timeout))

    def models(self, gateway: GatewayClient, round_id: int) -> list[records.ModelRecord]:
        found = (signed.record for signed in self.records_of(gateway, round_id).values())
        return [record for record in found if isinstance(record, records.ModelRecord)]

    def history(self, gateway: GatewayClient, last_round: int) -> Iterator[Signed[Any]]:
        """Yield the task's records through that round, in an order that `history.rounds` can fold."""
        changes = 0
        for round_id in range(self.first_round, last_round + 1):
            found = self.records_of(gateway, round_id)
            if (global_record := found.pop(self.task.node_id, None)) is None:
                raise ForgedRecord(f"the gateway left out the global record of round {round_id}")
            yield from self._changes[changes : (changes := global_record.record.membership)]
            yield from (global_record, *found.values())
            if self.task.secure:
                yield from self.steps(gateway, round_id)[0]

    def was_included(self, gateway: GatewayClient, round_id: int) -> bool:
        """Whether the server used the caller's update of a closed round, which may be one that a repair inherited."""
        if (parent := self.task.repairs) and round_id < parent.round_id:
            self._parent = self._parent or TaskView(gateway, parent.task_id, self.task.public_key)
            return self._parent.was_included(gateway, round_id)
        return gateway.signer.node_id in self.global_record(gateway, round_id + 1).included

    def has_answered(self, gateway: GatewayClient, round_id: int) -> bool:
        """Whether the caller has done its part in the round. One that has published only a key has not."""
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, node_id=gateway.signer.node_id)
        return any(not isinstance(found.record, records.MaskKey) for found in self._search(gateway, query)[0])

    def await_server_records(
        self, gateway: GatewayClient, after_block: int
    ) -> tuple[Signed[records.GlobalModel] | None, list[Signed[Call]], int]:
        """Wait for global records, or calls for witnesses or for scores, past `after_block`.

        Returns the newest global record if there is one, the calls since, and the block to go on from.
        """
        query = MetadataQuery(task_id=self.task_id, role="global-or-call" if self.task.witnesses else "global")
        if self.task.score_every:
            query = MetadataQuery(task_id=self.task_id, role="global-or-call-or-scoring")
        found: list[Transaction] = []
        while not found:
            found, after_block = self._search(gateway, query, wait=POLL_SECONDS, after_block=after_block)
        calls: list[Signed[Call]] = []
        while found and isinstance(record := found[-1].record, Call):
            self._from_owner(call := found.pop(), type(record))
            calls.append(Signed(record, 0, call.tx_id))
        return self._as_global(found[-1]) if found else None, calls[::-1], after_block

    def reports(
        self, gateway: GatewayClient, after_block: int, seconds: float
    ) -> tuple[list[records.WitnessReport], int]:
        """Wait for witnesses' reports past `after_block`. Also returns the block to go on from."""
        query = MetadataQuery(task_id=self.task_id, role="report")
        found, after_block = self._search(gateway, query, wait=min(seconds, POLL_SECONDS), after_block=after_block)
        return [self._pinned(transaction).record for transaction in found], after_block

    def score_request(self, gateway: GatewayClient, round_id: int) -> records.ScoreRequest | None:
        """Return the round's request for the silos' scores, if it has one."""
        found, _ = self._search(gateway, MetadataQuery(task_id=self.task_id, round_id=round_id, role="scoring"))
        return self._from_owner(found[0], records.ScoreRequest) if found else None

    def scores(
        self, gateway: GatewayClient, round_id: int, after_block: int, seconds: float
    ) -> tuple[list[Signed[records.ScoreReply]], int]:
        """Wait for the silos' scores past `after_block`. Also returns the block to go on from."""
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, role="score")
        found, after_block = self._search(gateway, query, wait=min(seconds, POLL_SECONDS), after_block=after_block)
        return list(map(self._pinned, found)), after_block

    def answers(
        self, gateway: GatewayClient, round_id: int, after_block: int, seconds: float
    ) -> tuple[list[Signed[Any]], int]:
        """Wait for clients' models and declines past `after_block`. Also returns the block to go on from."""
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, role="local")
        found, after_block = self._search(gateway, query, wait=min(seconds, POLL_SECONDS), after_block=after_block)
        return list(map(self._pinned, found)), after_block

    def address(self, gateway: GatewayClient, node_id: str, round_id: int | None = None) -> str:
        """Return the address of the holder of that round's model. With no round, the owner's or the caller's own."""
        return str(gateway.call("dataGet", task_id=self.task_id, round_id=round_id, node_id=node_id)["address"])

    def _global_record(self, gateway: GatewayClient, round_id: int) -> records.GlobalModel | None:
        return found.record if (found := self._signed_global_record(gateway, round_id)) else None

    def _signed_global_record(
        self, gateway: GatewayClient, round_id: int, wait: float = 0
    ) -> Signed[records.GlobalModel] | None:
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, role="global")
        found, _ = self._search(gateway, query, wait=wait)
        return self._as_global(found[0]) if found else None

    def _as_global(self, transaction: Transaction) -> Signed[records.GlobalModel]:
        return Signed(self._from_owner(transaction, records.GlobalModel), 0, transaction.tx_id)

    def _pinned(self, transaction: Transaction) -> Signed[Any]:
        if not self._has_pinned_key(transaction):
            raise ForgedRecord(f"a record of {transaction.record.node_id} was not signed with its pinned key")
        self.keys_seen[transaction.record.node_id].add(transaction.signer.public_key)
        if isinstance(transaction.record, records.Request):
            self._from_owner(transaction, records.Request)
        return Signed(transaction.record, 0, transaction.tx_id)

    def _has_pinned_key(self, transaction: Transaction) -> bool:
        record = transaction.record
        return self.roster.may_sign(record.node_id, transaction.signer.public_key, getattr(record, "round_id", 0))

    def _learn_keys(self, gateway: GatewayClient, found: list[Transaction]) -> None:
        """Read the changes of membership again if a key is unknown, since one may be replaced within a round."""
        if not all(map(self._has_pinned_key, found)):
            self.refresh_roster(gateway)

    def _await_task(self, gateway: GatewayClient) -> dict[str, Any]:
        while True:
            try:
                return gateway.call("taskGet", task_id=self.task_id, wait=POLL_SECONDS)
            except Refusal as refusal:
                if refusal.reason != "no-task":
                    raise

    def _search(self, gateway: GatewayClient, query: MetadataQuery, **poll: Any) -> tuple[list[Transaction], int]:
        found, reply = self._page(gateway, query, **poll)
        return found, reply["through_block"]

    def _all(self, gateway: GatewayClient, query: MetadataQuery) -> tuple[list[Signed[Any]], int]:
        found, reply = self._page(gateway, query)
        block = reply["through_block"]
        while reply["bookmark"]:
            more, reply = self._page(gateway, query.model_copy(update={"bookmark": reply["bookmark"]}))
            found += more
        return list(map(self._pinned, found)), block

    def _page(
        self, gateway: GatewayClient, query: MetadataQuery, **poll: Any
    ) -> tuple[list[Transaction], dict[str, Any]]:
        reply = gateway.call("metadataGet", **query.model_dump(exclude_none=True), **poll)
        found = [self._open(envelope) for envelope in reply["records"]]
        if not all(query.matches(transaction.envelope) for transaction in found):
            raise ForgedRecord("the gateway answered with a record that was not asked for")
        self._learn_keys(gateway, found)
        return found, reply

    def _apply_changes(self, envelopes: list[Any]) -> None:
        for envelope in envelopes[self.roster.changes :]:
            change = self._from_owner(transaction := self._open(envelope), records.MembershipChange)
            if change.sequence != self.roster.changes + 1:
                raise ForgedRecord("the gateway left out a change of membership")
            if isinstance(change, records.Admission) and change.member.node_id in self.roster.pinned_keys:
                raise ForgedRecord(f"the server admitted a second key under the name {change.member.node_id}")
            self._changes.append(Signed(change, 0, transaction.tx_id))
            self.roster.change(change)
            if isinstance(change, records.KeyChange):
                self.on_key_change(change)

    def _from_owner(self, transaction: Transaction, kind: type[Kind]) -> Kind:
        if transaction.signer.public_key != self.task.public_key or not isinstance(transaction.record, kind):
            raise ForgedRecord(f"a record of {transaction.record.node_id} was not signed by the task's owner")
        return transaction.record

    def _open(self, envelope: Any) -> Transaction:
        # A global record lists the whole cohort, and each client of this process is sent the same one.
        if (last := self._last_global) and last.envelope == envelope:
            return last
        try:
            transaction = open_envelope(envelope, self._ledger_id)
        except Refusal as refusal:
            raise ForgedRecord(f"the gateway answered with a forged record: {refusal}") from None
        if transaction.record.task_id != self.task_id:
            raise ForgedRecord("the gateway answered with a record of another task")
        if isinstance(transaction.record, records.GlobalModel):
            self._last_global = transaction
        return transaction
