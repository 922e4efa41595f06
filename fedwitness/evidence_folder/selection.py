"""Decides from a ledger's records alone which files an evidence folder holds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.steps import result_of
from fedwitness.fl_nodes.history import Round, RoundFold, Signed

from ..auditing.attempts import attempts_of
from ..runs.evidence_manifest import FileKind
from .declared_privacy import privacy_rules

# A file that records name in several roles counts as the last of them here, which is the most revealing.
_LEAST_TO_MOST_REVEALING: tuple[FileKind, ...] = (
    "masked-vector",  # First, or a client could hide a file of the server's by naming it as its vector.
    "server-payload",
    "server-model",
    "scores",
    "disputed-vector",
    "sum",
    "frozen-tensors",
    "global-model",
    "client-payload",
    "local-model",
    "single-client-model",
)
_ALWAYS_HELD = ("global-model", "frozen-tensors", "sum", "disputed-vector")
# Only a replay of the round reads these. They can reveal the server's data, or something of single clients.
_FOR_REPLAY = ("server-payload", "server-model", "scores")


@dataclass(slots=True)
class NamedFile:
    """A file that the ledger names, with the node and the round of the first record that does."""

    sha256: str
    kind: FileKind
    node_id: str
    round_id: int | None
    #: The nodes in whose folders an audit looks for it, the server first.
    holders: list[str]
    is_of_secure_task: bool
    #: For a `single-client-model`: the clients whose own model it is, or gives away.
    clients: set[str] = field(default_factory=set)

    @property
    def is_held_by_default(self) -> bool:
        return self.kind in _ALWAYS_HELD or (self.kind in _FOR_REPLAY and self.is_of_secure_task)


class Selection:
    """The tasks of a ledger, and the files that its records name, by digest."""

    def __init__(self, accepted: Iterable[Signed[Any]] = ()) -> None:
        self.tasks: dict[str, records.Task] = {}
        self.files: dict[str, NamedFile] = {}
        #: The rounds that opened a sum which is not the whole of what their global model averages.
        self.rounds_with_further_sums: list[int] = []
        #: For each change in the clients of a group's open sum: the two rounds, and the clients that are in only one.
        self.changed_sums: list[tuple[int, int, set[str]]] = []
        #: For each client that has over nine tenths of an open sum's weight: the rounds in which it does.
        self.dominated_sums: dict[str, list[int]] = defaultdict(list)
        #: The records that ε is computed from. They are kept only under differential privacy.
        self.privacy_records: list[records.Record] = []
        self._last_sums: dict[int, tuple[int, set[str]]] = {}
        self._folds: dict[str, RoundFold] = {}
        self._global_records: dict[str, tuple[str, int]] = {}
        self._signers: dict[str, set[str]] = defaultdict(set)
        # Round and base model -> the digest and the included clients of each global model made from them.
        self._closings: dict[tuple[int, str | None], list[tuple[str, set[str]]]] = defaultdict(list)
        self._just_named: list[NamedFile] = []
        for signed in accepted:
            self.add(signed)
        for fold in self._folds.values():
            if fold.open_round:
                self._add_secure_round(fold.open_round)

    def add(self, signed: Signed[Any]) -> list[NamedFile]:
        """Take in the next record. Returns the files that it names, or that the round which it closes disputes."""
        record, self._just_named = signed.record, []
        self._add(record)
        task = self.tasks.get(record.task_id)
        if task and privacy_rules(task) and not isinstance(record, records.Phase):
            self.privacy_records.append(record)
        if (fold := self._folds.get(record.task_id)) and (closed := fold.add(signed)):
            self._add_secure_round(closed)
        for sha256 in (file.sha256 for file in self._just_named):
            if sha256 in self._global_records and sha256 in self._signers:
                self._mark_single_client(sha256, self._signers[sha256])
        return self._just_named

    def _add(self, record: records.Record) -> None:
        if isinstance(record, records.Task):
            self.tasks[record.task_id] = record
            if record.secure:
                self._folds[record.task_id] = RoundFold(record)
            if frozen := record.model.frozen:
                self._name("frozen-tensors", frozen.sha256, record)
        elif isinstance(record, records.GlobalModel):
            self._add_global(record)
        elif isinstance(record, records.LocalModel):
            self._name("local-model", record.sha256, record)
            self._name("client-payload", record.payload.sha256 if record.payload else None, record)
            self._signers[record.sha256].add(record.node_id)
        elif isinstance(record, records.SumRequest):
            self._name("sum", record.sha256, record)
        elif isinstance(record, records.Masked):
            self._name("masked-vector", record.sha256, record)

    def _add_secure_round(self, round: Round) -> None:
        for attempt in attempts_of(round):
            for vector in () if attempt.is_settled else attempt.vectors.values():
                self._name("disputed-vector", vector.sha256, vector)
        opened = [result for result in map(result_of, round.steps.values()) if result and result.seeds]
        if round.closing_record and any(result.clients != round.included for result in opened):
            self.rounds_with_further_sums.append(round.number)
        for result in opened:
            self._add_open_sum(round, result)

    def _add_open_sum(self, round: Round, result: records.Result) -> None:
        clients = set(result.clients)
        if (last := self._last_sums.get(result.group)) and (differing := last[1] ^ clients):
            self.changed_sums.append((last[0], round.number, differing))
        self._last_sums[result.group] = round.number, clients
        if self.tasks[result.task_id].weighting == "samples":
            samples = {client: round.keys[client].record.num_samples for client in clients & round.keys.keys()}
            total = sum(samples.values())
            for client in (client for client, count in samples.items() if 10 * count > 9 * total):
                self.dominated_sums[client].append(round.number)

    def _add_global(self, record: records.GlobalModel) -> None:
        self._name("global-model", record.sha256, record)
        self._name("server-payload", record.payload.sha256 if record.payload else None, record)
        self._name("server-model", record.root_sha256, record)
        self._name("scores", record.scores_sha256, record)
        self._global_records.setdefault(record.sha256, (record.node_id, record.round_id))
        included = set(record.included)
        # The digest need not be the client's: a server's learning rate or optimiser only rescales the update.
        if len(included) == 1:
            self._mark_single_client(record.sha256, included)
        # A repair closes a round again. Two averages that differ by one client give away that client's model.
        earlier_closings = self._closings[record.round_id, record.base_sha256]
        for sha256, earlier in earlier_closings:
            if earlier and included and len(differing := earlier ^ included) == 1:
                self._mark_single_client(sha256, differing)
        earlier_closings.append((record.sha256, included))

    def _name(self, kind: FileKind, sha256: str | None, record: records.Record) -> None:
        if sha256 is None:
            return
        task, round_id = self.tasks[record.task_id], getattr(record, "round_id", None)
        is_secure = task.secure is not None
        file = self.files.setdefault(sha256, NamedFile(sha256, kind, record.node_id, round_id, [], is_secure))
        file.kind = max(file.kind, kind, key=_LEAST_TO_MOST_REVEALING.index)
        file.holders = list(dict.fromkeys([*file.holders, task.node_id, record.node_id]))
        self._just_named.append(file)

    def _mark_single_client(self, sha256: str, clients: set[str]) -> None:
        file = self.files[sha256]
        file.kind, (file.node_id, file.round_id) = "single-client-model", self._global_records[sha256]
        file.clients |= clients
