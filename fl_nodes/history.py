"""The one fold from a task's signed records to its rounds. The server, the debugger and the audit all use it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster

Record = TypeVar("Record", bound=records.Record, covariant=True)


@dataclass(frozen=True, slots=True)
class Signed(Generic[Record]):
    """A verified record. `block` is 0 where it came from a gateway, which does not say."""

    record: Record
    block: int
    tx_id: str


@dataclass
class PhaseStep:
    """One step of secure aggregation: the server's request, and the replies by client."""

    request: Signed[records.Request]
    replies: dict[str, Signed[records.Reply]] = field(default_factory=dict)


@dataclass
class Round:
    """A global record, the answers of its cohort, and the next global record, which closes the round."""

    global_record: Signed[records.GlobalModel]
    #: The task's clients when the round opened, in node order.
    members: tuple[str, ...]
    models: dict[str, Signed[records.LocalModel]] = field(default_factory=dict)
    declines: dict[str, Signed[records.Decline]] = field(default_factory=dict)
    closing_record: Signed[records.GlobalModel] | None = None
    #: Under secure aggregation there are no `models`, but the clients' keys, and each group's steps in order.
    keys: dict[str, Signed[records.MaskKey]] = field(default_factory=dict)
    steps: dict[int, list[PhaseStep]] = field(default_factory=dict)
    #: Each client's place in the order of admission.
    places: Mapping[str, int] = field(default_factory=dict)
    #: By the client whose file was lost: the server's call for witnesses, and their reports by witness.
    calls: dict[str, Signed[records.WitnessCall]] = field(default_factory=dict)
    reports: dict[str, dict[str, Signed[records.WitnessReport]]] = field(default_factory=dict)
    #: The server's request that the silos score the model which this round gave, and their replies by silo.
    score_request: Signed[records.ScoreRequest] | None = None
    scores: dict[str, Signed[records.ScoreReply]] = field(default_factory=dict)

    def add(self, signed: Signed[Any]) -> None:
        """Take in any record of the round but a global one. A reply must come after its request."""
        record = signed.record
        if isinstance(record, records.LocalModel):
            self.models[record.node_id] = signed
        elif isinstance(record, records.Decline):
            self.declines[record.node_id] = signed
        elif isinstance(record, records.MaskKey):
            self.keys[record.node_id] = signed
        elif isinstance(record, records.WitnessCall):
            self.calls[record.holder] = signed
        elif isinstance(record, records.WitnessReport):
            self.reports.setdefault(record.holder, {})[record.node_id] = signed
        elif isinstance(record, records.ScoreRequest):
            self.score_request = signed
        elif isinstance(record, records.ScoreReply):
            self.scores[record.node_id] = signed
        elif isinstance(record, records.Request):
            if record.step == len(steps := self.steps.setdefault(record.group, [])) + 1:
                steps.append(PhaseStep(signed))
        elif isinstance(record, records.Reply):
            for step in self.steps.get(record.group, [])[record.step - 1 : record.step]:
                if step.request.tx_id == record.request_tx_id:
                    step.replies.setdefault(record.node_id, signed)

    @property
    def answers(self) -> dict[str, Signed[Any]]:
        """Each client's model record, key or decline."""
        return {**self.models, **self.keys, **self.declines}

    @property
    def number(self) -> int:
        return self.global_record.record.round_id

    @property
    def included(self) -> list[str]:
        return self.closing_record.record.included if self.closing_record else []

    @property
    def excluded(self) -> dict[str, records.Exclusion]:
        excluded = self.closing_record.record.excluded if self.closing_record else {}
        return {client: excluded[client] for client in records.in_node_order(excluded)}

    @property
    def usable(self) -> list[str]:
        return self.closing_record.record.usable if self.closing_record else []

    def local_records(self, clients: Iterable[str]) -> list[records.LocalModel]:
        """Return these clients' model records. A secure round has none."""
        return [] if self.keys else [self.models[client].record for client in clients]


class RoundFold:
    """Folds one task's records, in ledger order, and holds only the open round.

    A repair starts from `repaired`: its parent's round, which its own first global record closes again.
    """

    def __init__(self, task: records.Task, repaired: Round | None = None) -> None:
        self._roster = Roster(task)
        self._members: tuple[str, ...] | None = None
        self.open_round = repaired and replace(repaired, closing_record=None)

    @property
    def members(self) -> tuple[str, ...]:
        """The task's clients now, in node order."""
        if self._members is None:
            self._members = tuple(records.in_node_order(self._roster.clients))
        return self._members

    def add(self, signed: Signed[Any]) -> Round | None:
        """Take in a record. Returns the round that it closes, if it closes one."""
        record, current = signed.record, self.open_round
        if isinstance(record, records.MembershipChange):
            self._roster.change(record)
            self._members = None
        elif isinstance(record, records.GlobalModel):
            self.open_round = Round(signed, self.members, places=self._roster.places) if record.cohort else None
            if current:
                current.closing_record = signed
            return current
        elif current:
            current.add(signed)
        return None


def rounds(task: records.Task, signed: Iterable[Signed[Any]], repaired: Round | None = None) -> Iterator[Round]:
    """Yield each round of a task as it closes, and last the open one, if there is one."""
    fold = RoundFold(task, repaired)
    yield from filter(None, map(fold.add, signed))
    if fold.open_round:
        yield fold.open_round
