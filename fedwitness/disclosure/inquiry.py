"""The part of an audit that disclosures add: it replays their clients, and says who is cleared."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round, Signed

from ..auditing.checks.base import Check, location_of
from ..auditing.commitments import Answer, Commitments, trained_answers
from ..auditing.context import AuditContext
from ..auditing.findings import AuditReport, Finding, Location
from ..auditing.holders import name_of
from ..auditing.replays import CannotReplay
from ..errors import InputError
from .client_replay import ClientReplay
from .file import DisclosureFile
from .opened import Opened, opened_by
from .rebuilding import Rebuilt, rebuild

CODES = ("wrong-update", "wrong-claim", "wrong-setup", "replay", "disclosure", "cleared")


class Inquiry:
    """The disclosures of one audit, and what has come of them in all its tasks.

    With `rounds`, only those are replayed, and the earlier ones on which a client's state depends.
    """

    def __init__(self, files: Sequence[Path], rounds: Collection[int] = ()) -> None:
        if wrong := [number for number in rounds if type(number) is not int or number < 1]:
            raise InputError(f"a round is a whole number from 1, not {wrong[0]!r:.20}")
        self.rounds = frozenset(rounds)
        self.opened = {one.sha256: one for file in files for one in opened_by(DisclosureFile.read(file))}
        self.clients = {one.opening.node_id for one in self.opened.values()}
        #: The commitments that it has found on the ledger.
        self.found: set[str] = set()
        #: The rounds that were reproduced, by client.
        self.reproduced: dict[str, list[int]] = defaultdict(list)
        #: What a reader should know of a client's set-up.
        self.remarks: dict[str, dict[str, None]] = defaultdict(dict)
        self._rebuilt: dict[tuple[str, str], Rebuilt | CannotReplay] = {}

    def check(self) -> Check:
        """Return a new check, for one task."""
        return ReplayCheck(self)

    def rebuilt(self, opened: Opened, context: AuditContext) -> Rebuilt:
        """Return the client's set-up, which is built once. Raises `CannotReplay` if it cannot be."""
        opening = opened.opening
        shared, own = ((context.task.task_id, key) for key in (opening.setup.model_dump_json(), opened.sha256))
        if not (found := self._rebuilt.get(shared) or self._rebuilt.get(own)):
            given = context.supplied, opened.samples, opened.header.vocabulary, partial(_frozen_file, context)
            try:
                found = self._rebuilt[shared] = rebuild(opening.setup, context.task, *given)
            except CannotReplay as error:  # Its own samples may be the cause.
                found = self._rebuilt[own] = error
        if isinstance(found, CannotReplay):
            raise CannotReplay(str(found))
        return found

    def conclude(self, report: AuditReport) -> None:
        """Clear each client against which nothing was proved, and of whose replay nothing is unchecked."""
        strangers = self.clients - {self.opened[sha256].opening.node_id for sha256 in self.found}
        # One finding says it for all their rounds.
        report.unchecked[:] = [one for one in report.unchecked if one.code != "replay" or one.node_id not in strangers]
        open_cases = {name_of(finding.node_id) for finding in report.findings if finding.kind == "proof"}
        open_cases |= {name_of(finding.node_id) for finding in report.unchecked if finding.code in CODES}
        for client in records.in_node_order(self.clients - open_cases):
            rounds = sorted(set(self.reproduced[client]))
            if client in strangers:
                message = f"The disclosure of {client} opens no commitment on this ledger. Is it of another run?"
                report.add(Location().unchecked("disclosure", client, message))
            elif self.rounds and not self.rounds.intersection(rounds):
                message = f"{client} signed no update in {_in_words(sorted(self.rounds))}, so none was replayed."
                report.add(Location().unchecked("disclosure", client, message))
            else:
                report.cleared.append(client)
                report.add(Location().note("cleared", client, self._clearance(client, rounds)))

    def _clearance(self, client: str, rounds: list[int]) -> str:
        if not rounds:
            return f"{client} opened its commitment, and signed no update."
        return " ".join(
            [
                f"In {_in_words(rounds)}, {client} signed exactly what its committed samples give.",
                *["Its other rounds were not replayed."] * bool(self.rounds),
                "That does not show that those samples are sound.",
                *self.remarks[client],
            ]
        )


class ReplayCheck(Check):
    """Trains each disclosing client again, with its own code, and compares bit for bit."""

    codes = CODES

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry = inquiry
        self._commitments = Commitments()
        self._task_tx_ids: dict[str, str] = {}
        self._replays = {client: ClientReplay(client) for client in records.in_node_order(inquiry.clients)}

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        record = signed.record
        if record.node_id not in self._replays or not isinstance(record, records.Join | records.Commitment):
            return
        self._commitments.add(record)
        if isinstance(record, records.Join):
            self._task_tx_ids[record.task_id] = record.task_tx_id
        if opened := self._opened(record.commitment_sha256, record.node_id):
            self._inquiry.found.add(opened.sha256)
            if record.num_samples != (held := opened.opening.num_samples):
                message = f"{record.node_id} signed that it has {record.num_samples} samples, and committed to {held}."
                yield location_of(signed).proof("wrong-claim", record.node_id, message)

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        answers, chosen = trained_answers(round), self._inquiry.rounds
        if chosen and round.number > max(chosen):
            return
        is_asked = not context.is_inherited(round) and (not chosen or round.number in chosen)
        for client in filter(answers.__contains__, self._replays):
            signed = answers[client]
            has_state = bool(signed.record.provenance and signed.record.provenance.history_sha256)
            if not (is_asked or has_state):
                continue
            try:
                proofs = list(self._judge(signed, round, context))
            except CannotReplay as error:
                if is_asked:
                    yield location_of(signed).unchecked("replay", client, f"{client} is not cleared: {error}.")
                continue
            if not context.is_inherited(round):
                self._inquiry.reproduced[client].append(round.number)
                yield from proofs

    on_unclosed = on_round

    def _judge(self, signed: Signed[Answer], round: Round, context: AuditContext) -> Iterator[Finding]:
        answer, client = signed.record, signed.record.node_id
        if gap := self._commitments.gap(answer, round):
            raise CannotReplay(gap)
        assert answer.provenance
        if not (opened := self._opened(answer.provenance.commitment_sha256, client)):
            raise CannotReplay("no disclosure opens the commitment that its record names")
        if opened.opening.task_tx_id != self._task_tx_ids.get(answer.task_id):
            raise CannotReplay("it committed to another version of the task than the ledger holds")
        rebuilt = self._inquiry.rebuilt(opened, context)
        if rebuilt.departure:
            if rebuilt.doubt:
                raise CannotReplay(f"it seems to have committed to {rebuilt.departure}, but {rebuilt.doubt}")
            yield location_of(signed).proof("wrong-setup", client, f"{client} committed to {rebuilt.departure}.")
            return
        self._inquiry.remarks[client] |= dict.fromkeys(_remarks(rebuilt, context.task))
        yield from self._replays[client].judge(signed, round, opened, rebuilt, context)

    def _opened(self, commitment: str | None, client: str) -> Opened | None:
        opened = self._inquiry.opened.get(commitment or "")
        return opened if opened and opened.opening.node_id == client else None


def _remarks(rebuilt: Rebuilt, task: records.Task) -> Iterator[str]:
    declared = [(rule.name, rule.parameters) for rule in task.defenses]
    for code in rebuilt.setup.defenses:
        if (code.name, code.parameters) not in declared:
            yield f"It applied a defence that the task does not declare: {code.name} with {code.parameters!s:.300}."
    if rebuilt.structure_doubt:
        yield f"Whether its model has the task's structure is not known: {rebuilt.structure_doubt}."


def _frozen_file(context: AuditContext, file: records.FrozenFile) -> Path:
    if not (path := context.file(file.sha256, context.task.node_id)):
        raise CannotReplay("the folder lacks the file of the model's frozen tensors")
    return path


def _in_words(rounds: list[int]) -> str:
    """Name sorted rounds, as in "rounds 1 to 3, 7"."""
    known = set(rounds)
    firsts, lasts = ([n for n in rounds if n + step not in known] for step in (-1, 1))
    spans = [f"{first} to {last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)]
    return f"round{'s' * (len(rounds) > 1)} {', '.join(spans[:20])}{' and others' * (len(spans) > 20)}"
