"""A run's ledger as a list of rounds. A repair has its parent's rounds up to the repaired one, then its own."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.exchange.store import file_digest, models_folder, read_file
from fedwitness.fl_nodes.history import Round, RoundFold, Signed
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.weights import UnusableModel, Weights
from fedwitness.ledger_gateway.ledger import VerifiedBlock
from fedwitness.ledger_gateway.world_state import KeyValues

from ..errors import DamagedLedger, InputError
from .entries import Entry, replay_on, sound
from .evidence_manifest import Manifest
from .folder import RunFolder
from .stored_ledger import block_reader, tasks_in_scope


class Timeline:
    """The tasks and rounds of the entries that `see` has been given. The run's own task is the newest."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.tasks: dict[str, records.Task] = {}
        self.admitted: set[str] = set()
        self.finished: set[str] = set()
        self.lines: dict[str, list[Round]] = {}
        self._folds: dict[str, RoundFold] = {}
        self.entries: list[Signed[records.Record]] = []
        self._digests: dict[tuple[Path, int, int, int], str] = {}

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
        """The clients that repairs have left out for good."""
        return records.in_node_order({*self.clients} - self.admitted - {member.node_id for member in self.task.members})

    @property
    def rounds(self) -> list[Round]:
        """The run's rounds, including one that is still open."""
        return self.lines[self.task.task_id] if self.tasks else []

    @property
    def closed(self) -> int:
        rounds = self.rounds
        return len(rounds) - bool(rounds and rounds[-1].closing_record is None)

    @cached_property
    def left_out(self) -> set[str]:
        """The digests of the files that an evidence folder lacks on purpose."""
        manifest = Manifest.of(self.folder)
        return {file.sha256 for file in manifest.left_out} if manifest else set()

    def left_out_error(self) -> InputError:
        advice = "Use the run's folder, or evidence that was written with --with-local-models."
        return InputError(
            f"this needs a client's own model, which the evidence {self.folder.path} leaves out. {advice}"
        )

    def up_to(self, task_id: str) -> "Timeline":
        """Return a view whose own task is this one. It shares the entries and the rounds, and is only for reading."""
        view, ids = copy.copy(self), list(self.tasks)
        view.tasks = {earlier: self.tasks[earlier] for earlier in ids[: ids.index(task_id) + 1]}
        return view

    def round(self, number: int) -> Round:
        if type(number) is not int or not 1 <= number <= self.closed:
            have = f"The closed rounds are 1 to {self.closed}." if self.closed else "No round has closed."
            raise InputError(f"{self.folder.path} has no round {number!r:.20}. {have}")
        return self.rounds[number - 1]

    def see(self, entry: Entry) -> None:
        record = entry.transaction.record
        signed: Signed[Any] = Signed(record, entry.block, entry.transaction.tx_id)
        self.entries.append(signed)
        if isinstance(record, records.SurveyRecord):  # A survey comes before its task, under an id of its own.
            return
        if isinstance(record, records.Task):
            self._begin(record)
        elif isinstance(record, records.Admission):
            self.admitted.add(record.member.node_id)
        elif isinstance(record, records.Finish):
            self.finished.add(record.task_id)
        (fold := self._folds[record.task_id]).add(signed)
        if isinstance(record, records.GlobalModel) and fold.open_round:
            self.lines[record.task_id].append(fold.open_round)

    def file(self, sha256: str, maker: str) -> Path:
        """Return the path of a copy of a model's file, after checking its digest."""
        name = records.weights_file(sha256)
        copies = [models_folder(self.folder.nodes, holder) / name for holder in (self.task.node_id, maker)]
        present = [path for path in copies if path.is_file()]
        # A silo keeps no second copy of a global model that is the same as its own.
        if not (present := present or sorted(self.folder.nodes.glob(f"*/models/{name}"))):
            if sha256 in self.left_out:
                raise self.left_out_error()
            kept = self.task.keep_models
            cause = "" if kept == "all" else f". The task has keep_models: {kept}, which deletes the earlier rounds'."
            raise InputError(f"{maker}'s model {name} is not in {self.folder.nodes}{cause}")
        if intact := next((path for path in present if self._digest(path) == sha256), None):
            return intact
        raise DamagedLedger(f"{present[0]} is not the file that {maker} signed. Audit the run.")

    def load(self, sha256: str, maker: str) -> Weights:
        try:
            return load_weights(self.file(sha256, maker), self.task.model.tensors)
        except UnusableModel as fault:
            raise InputError(f"{maker}'s model {sha256[:12]} is unusable: {fault}") from None

    def read_file(self, sha256: str, maker: str, tensors: Sequence[records.Tensor] | None) -> Weights:
        """Load any file that a record names, as a `Strategy` asks for it."""
        try:
            return read_file(self.file(sha256, maker), tensors)
        except UnusableModel as fault:
            raise InputError(f"{maker}'s file {sha256[:12]} is unusable: {fault}") from None

    def _digest(self, path: Path) -> str:
        """Hash a file, unless it is unchanged since the last time. A trace reads each model several times."""
        status = path.stat()
        if (key := (path, status.st_ino, status.st_size, status.st_ctime_ns)) not in self._digests:
            self._digests[key] = file_digest(path)
        return self._digests[key]

    def _begin(self, task: records.Task) -> None:
        line = []
        if parent := task.repairs:
            if parent.task_id not in self.lines:
                raise DamagedLedger(f"{self.folder.ledger} does not list {parent.task_id}, which the run repairs")
            line = self.lines[parent.task_id][: parent.round_id]
        self._folds[task.task_id] = fold = RoundFold(task, line.pop() if line else None)
        self.tasks[task.task_id], self.lines[task.task_id] = task, [*line, *filter(None, [fold.open_round])]


class Reader:
    """Follows a ledger that may still grow. Each block is verified, once, and with `keeps_blocks` stays in `blocks`."""

    def __init__(self, folder: RunFolder, keeps_blocks: bool = False) -> None:
        self.timeline = Timeline(folder)
        self.blocks: list[VerifiedBlock] = []
        self._keeps_blocks = keeps_blocks
        self._news, self._scope, self._state = block_reader(folder), tasks_in_scope(folder), KeyValues()

    def read_on(self) -> Timeline:
        for entry in sound(replay_on(self._state, self._new_blocks(), self._scope), self.timeline.folder):
            self.timeline.see(entry)
        return self.timeline

    def close(self) -> None:
        self._state.close()

    def _new_blocks(self) -> Iterator[VerifiedBlock]:
        for block in self._news():
            if self._keeps_blocks:
                self.blocks.append(block)
            yield block
