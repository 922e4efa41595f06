"""A run's ledger as one line of rounds. After a repair, that is its parent's rounds up to the repair, then its own."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from fedwitness.chaincode import records
from fedwitness.fl_nodes.store import file_digest, models_folder
from fedwitness.fl_nodes.weights import UnusableModel, Weights, load_weights
from fedwitness.ledger_gateway.world_state import KeyValues

from .auditing.history import Entry, replay_on, sound
from .errors import DamagedLedger, InputError
from .run_folder import RunFolder
from .stored_ledger import follower, tasks_in_scope

Record = TypeVar("Record", bound=records.Record, covariant=True)


@dataclass(frozen=True, slots=True)
class Signed(Generic[Record]):
    record: Record
    block: int
    tx_id: str


@dataclass
class Round:
    opening: Signed[records.GlobalModel]
    models: dict[str, Signed[records.LocalModel]] = field(default_factory=dict)
    declines: dict[str, Signed[records.Decline]] = field(default_factory=dict)
    closing: Signed[records.GlobalModel] | None = None

    @property
    def number(self) -> int:
        return self.opening.record.round_id

    @property
    def included(self) -> list[str]:
        return self.closing.record.included if self.closing else []

    @property
    def excluded(self) -> dict[str, records.Exclusion]:
        excluded = self.closing.record.excluded if self.closing else {}
        return {client: excluded[client] for client in records.in_node_order(excluded)}

    @property
    def usable(self) -> list[str]:
        return self.closing.record.usable if self.closing else []


class Timeline:
    """Feed it the entries that count. The run's own task is the newest."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.tasks: dict[str, records.Task] = {}
        self.admitted: set[str] = set()
        self.finished: set[str] = set()
        self.lines: dict[str, list[Round]] = {}
        self.entries: list[Signed[records.Record]] = []

    @classmethod
    def read(cls, folder: RunFolder) -> "Timeline":
        with closing(Reader(folder)) as reader:
            return reader.read_on()

    @property
    def task(self) -> records.Task:
        if not self.tasks:
            raise InputError(f"the ledger in {self.folder.path} holds no task")
        return next(reversed(self.tasks.values()))

    @property
    def clients(self) -> list[str]:
        first = {member.node_id for task in self.tasks.values() for member in task.members}
        return records.in_node_order(first | self.admitted)

    @property
    def barred(self) -> list[str]:
        """Those that repairs have left out for good."""
        return records.in_node_order({*self.clients} - self.admitted - {member.node_id for member in self.task.members})

    @property
    def rounds(self) -> list[Round]:
        """With the open one, if there is one."""
        return self.lines[self.task.task_id] if self.tasks else []

    @property
    def closed(self) -> int:
        rounds = self.rounds
        return len(rounds) - bool(rounds and rounds[-1].closing is None)

    def round(self, number: int) -> Round:
        if type(number) is not int or not 1 <= number <= self.closed:
            have = f"The closed rounds are 1 to {self.closed}." if self.closed else "No round has closed."
            raise InputError(f"{self.folder.path} has no round {number!r:.20}. {have}")
        return self.rounds[number - 1]

    def see(self, entry: Entry) -> None:
        record = entry.transaction.record
        signed: Signed[Any] = Signed(record, entry.block, entry.transaction.tx_id)
        self.entries.append(signed)
        match record:
            case records.Task():
                self.tasks[record.task_id], self.lines[record.task_id] = record, list(self._inherited(record))
            case records.Admission():
                self.admitted.add(record.member.node_id)
            case records.GlobalModel():
                if line := self.lines[record.task_id]:
                    line[-1].closing = signed
                if record.cohort:
                    line.append(Round(signed))
            case records.LocalModel():
                self.lines[record.task_id][-1].models[record.node_id] = signed
            case records.Decline():
                self.lines[record.task_id][-1].declines[record.node_id] = signed
            case records.Finish():
                self.finished.add(record.task_id)

    def file(self, sha256: str, maker: str) -> Path:
        """A copy that has this digest."""
        name = records.weights_file(sha256)
        copies = [models_folder(self.folder.nodes, holder) / name for holder in (self.task.node_id, maker)]
        if not (present := [path for path in copies if path.is_file()]):
            raise InputError(f"{maker}'s model {name} is not in {self.folder.nodes}")
        if intact := next((path for path in present if file_digest(path) == sha256), None):
            return intact
        raise DamagedLedger(f"{present[0]} is not the file that {maker} signed. Audit the run.")

    def load(self, sha256: str, maker: str) -> Weights:
        try:
            return load_weights(self.file(sha256, maker), self.task.model.tensors)
        except UnusableModel as fault:
            raise InputError(f"{maker}'s model {sha256[:12]} is unusable: {fault}") from None

    def _inherited(self, task: records.Task) -> Iterator[Round]:
        if parent := task.repairs:
            if parent.task_id not in self.lines:
                raise DamagedLedger(f"{self.folder.ledger} does not list {parent.task_id}, which the run repairs")
            *before, again = self.lines[parent.task_id][: parent.round_id]
            yield from (*before, replace(again, closing=None))


class Reader:
    """Follows a ledger that may still grow. Each block is verified, once."""

    def __init__(self, folder: RunFolder) -> None:
        self.timeline = Timeline(folder)
        self._news, self._scope, self._state = follower(folder), tasks_in_scope(folder), KeyValues()

    def read_on(self) -> Timeline:
        for entry in sound(replay_on(self._state, self._news(), self._scope), self.timeline.folder):
            self.timeline.see(entry)
        return self.timeline

    def close(self) -> None:
        self._state.close()
