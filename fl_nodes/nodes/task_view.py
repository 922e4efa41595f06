"""One task as a node sees it through a gateway that it need not trust: every record is verified."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Transaction, open_envelope
from fedwitness.chaincode.queries import MetadataQuery
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.roster import Roster
from fedwitness.ledger_gateway.client import GatewayClient, GatewayError

POLL_SECONDS = 30.0

Kind = TypeVar("Kind", bound=records.Record)


class ForgedRecord(GatewayError):
    """The gateway answered with something that the pinned key did not sign, or that was not asked for."""


@dataclass(frozen=True)
class Answer:
    """What a client said in a round."""

    tx_id: str
    record: records.LocalModel | records.Decline


class TaskView:
    """Waits until the task exists. The nodes of one process share a view, and each brings its own line."""

    def __init__(self, line: GatewayClient, task_id: str, owner_key: str) -> None:
        self._ledger_id = line.gateway.ledger_id
        self.task_id = task_id
        self._last_opening: Transaction | None = None
        reply = self._await_task(line)
        created = self._open(reply["task"])
        if not isinstance(created.record, records.Task) or created.signer.public_key != owner_key:
            raise ForgedRecord(f"task {task_id} was not signed by its owner")
        self.task, self.task_tx_id = created.record, created.tx_id
        self.first_round = self.task.repairs.round_id + 1 if self.task.repairs else 1
        self.had_finished = reply["finish"] is not None
        self.roster = Roster(self.task)
        self.changes: list[records.MembershipChange] = []
        self._apply_changes(reply["changes"])

    def refresh_roster(self, line: GatewayClient) -> None:
        self._apply_changes(line.call("taskGet", task_id=self.task_id)["changes"])

    def join(self, line: GatewayClient, num_samples: int, address: str) -> None:
        """The salt follows from the node's key, so after a restart this is the same record again."""
        private = {"address": address, "salt": line.signer.secret(f"salt {self.task_tx_id}")}
        join = records.Join(
            task_id=self.task_id,
            node_id=line.signer.node_id,
            task_tx_id=self.task_tx_id,
            num_samples=num_samples,
            address_sha256=records.digest_of(private),
        )
        try:
            line.submit("nodeJoin", join, private)
        except Refusal as refusal:
            if refusal.reason != "no-task":
                raise
            self._await_task(line)  # This node's gateway lags behind the one that showed the task.
            line.submit("nodeJoin", join, private)

    def has_joined(self, line: GatewayClient, node_id: str, seconds: float) -> bool:
        """It waits for up to one poll."""
        wait = min(max(0.0, seconds), POLL_SECONDS)
        return bool(line.call("nodeGet", task_id=self.task_id, node_id=node_id, wait=wait)["join"])

    def last_opening(self, line: GatewayClient) -> records.GlobalModel | None:
        """The newest global record, found by doubling and halving."""
        last, step, is_growing = None, 1, True
        while step:
            round_id = (last.round_id if last else self.first_round - 1) + step
            found = self._opening(line, round_id) if round_id <= self.task.rounds + 1 else None
            last, is_growing = found or last, is_growing and found is not None
            step = 2 * step if is_growing else step // 2
        return last

    def opened(self, line: GatewayClient, round_id: int) -> records.GlobalModel:
        if found := self._opening(line, round_id):
            return found
        raise ForgedRecord(f"the gateway left out the global record of round {round_id}")

    def global_model(
        self, line: GatewayClient, round_id: int, is_wanted: Callable[[], bool] = lambda: True
    ) -> records.GlobalModel | None:
        """Waits for the round to open, for as long as that is wanted."""
        while is_wanted():
            if found := self._opening(line, round_id, min(POLL_SECONDS, line.patience)):
                return found
        return None

    def models(self, line: GatewayClient, round_id: int) -> list[records.ModelRecord]:
        """All that a round has so far, in node order."""
        return [record for record in self._round(line, round_id) if isinstance(record, records.ModelRecord)]

    def local_models(self, line: GatewayClient, round_id: int) -> dict[str, records.LocalModel]:
        return {r.node_id: r for r in self._round(line, round_id) if isinstance(r, records.LocalModel)}

    def answered(self, line: GatewayClient, round_id: int) -> list[str]:
        return [record.node_id for record in self._round(line, round_id) if record.node_id != self.task.node_id]

    def has_answered(self, line: GatewayClient, round_id: int) -> bool:
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, node_id=line.signer.node_id)
        return bool(self._search(line, query)[0])

    def newest_global_model(self, line: GatewayClient, after_block: int) -> tuple[records.GlobalModel, int]:
        """Waits for one past `after_block`. Also gives the block to go on from."""
        query = MetadataQuery(task_id=self.task_id, role="global")
        while True:
            found, after_block = self._search(line, query, wait=POLL_SECONDS, after_block=after_block)
            if found:
                return self._from_owner(found[-1], records.GlobalModel), after_block

    def answers(self, line: GatewayClient, round_id: int, after_block: int, seconds: float) -> tuple[list[Answer], int]:
        query = MetadataQuery(task_id=self.task_id, round_id=round_id, role="local")
        found, after_block = self._search(line, query, wait=min(seconds, POLL_SECONDS), after_block=after_block)
        answers = []
        for transaction in found:
            record = self._pinned(transaction)
            assert isinstance(record, records.LocalModel | records.Decline)
            answers.append(Answer(transaction.tx_id, record))
        return answers, after_block

    def address(self, line: GatewayClient, node_id: str, round_id: int | None = None) -> str:
        """Of the holder of that round's model. Only the owner may leave the round out."""
        return str(line.call("dataGet", task_id=self.task_id, round_id=round_id, node_id=node_id)["address"])

    def _opening(self, line: GatewayClient, round_id: int, wait: float = 0) -> records.GlobalModel | None:
        found, _ = self._search(line, MetadataQuery(task_id=self.task_id, round_id=round_id, role="global"), wait=wait)
        return self._from_owner(found[0], records.GlobalModel) if found else None

    def _round(self, line: GatewayClient, round_id: int) -> list[records.Record]:
        found: dict[str, records.Record] = {}
        page: dict[str, Any] = {}
        while True:
            reply = line.call("metadataGet", task_id=self.task_id, round_id=round_id, **page)
            found |= {record.node_id: record for record in map(self._pinned, map(self._open, reply["records"]))}
            if not reply["bookmark"]:
                return [found[node_id] for node_id in records.in_node_order(found)]
            page = {"bookmark": reply["bookmark"]}

    def _pinned(self, transaction: Transaction) -> records.Record:
        if transaction.signer.public_key != self.roster.pinned_keys.get(transaction.record.node_id):
            raise ForgedRecord(f"a record of {transaction.record.node_id} was not signed with its pinned key")
        return transaction.record

    def _await_task(self, line: GatewayClient) -> dict[str, Any]:
        while True:
            try:
                return line.call("taskGet", task_id=self.task_id, wait=POLL_SECONDS)
            except Refusal as refusal:
                if refusal.reason != "no-task":
                    raise

    def _search(self, line: GatewayClient, query: MetadataQuery, **poll: Any) -> tuple[list[Transaction], int]:
        reply = line.call("metadataGet", **query.model_dump(exclude_none=True), **poll)
        found = [self._open(envelope) for envelope in reply["records"]]
        if not all(query.matches(transaction.envelope) for transaction in found):
            raise ForgedRecord("the gateway answered with a record that was not asked for")
        return found, reply["through_block"]

    def _apply_changes(self, envelopes: list[Any]) -> None:
        for envelope in envelopes[self.roster.changes :]:
            change = self._from_owner(self._open(envelope), records.MembershipChange)
            if change.sequence != self.roster.changes + 1:
                raise ForgedRecord("the gateway left out a change of membership")
            self.roster.change(change)
            self.changes.append(change)

    def _from_owner(self, transaction: Transaction, kind: type[Kind]) -> Kind:
        if transaction.signer.public_key != self.task.public_key or not isinstance(transaction.record, kind):
            raise ForgedRecord(f"a record of {transaction.record.node_id} was not signed by the task's owner")
        return transaction.record

    def _open(self, envelope: Any) -> Transaction:
        # A global record lists the whole cohort, and each client of this process is sent the same one.
        if (last := self._last_opening) and last.envelope == envelope:
            return last
        try:
            transaction = open_envelope(envelope, self._ledger_id)
        except Refusal as refusal:
            raise ForgedRecord(f"the gateway answered with a forged record: {refusal}") from None
        if transaction.record.task_id != self.task_id:
            raise ForgedRecord("the gateway answered with a record of another task")
        if isinstance(transaction.record, records.GlobalModel):
            self._last_opening = transaction
        return transaction
