"""A silo's own audit: it checks each block as it comes, and answers a round only once all before it has passed."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any, get_args

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.exchange.routes import Exchange, Remote
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.ledger import VerifiedBlock
from fedwitness.network.consortium import SERVER

from ..auditing.audit import reporting_failure
from ..auditing.findings import AuditReport, Finding
from ..auditing.ledger_audit import LedgerAudit
from ..auditing.silo_audit import SiloAudit
from ..auditing.sources import BlockSource
from ..auditing.supplied import Supplied
from ..errors import DamagedLedger, RunFailed
from ..evidence_folder.selection import NamedFile, Selection
from ..runs.entries import Entry
from ..runs.stored_ledger import Scope, verified_blocks
from .config import NodeConfig
from .connections import RetryingGatewayClient
from .ledger_follower import AuditStop, LedgerFollower
from .public_files import ServersFiles
from .status import Status

_LONGEST_PAUSE = 2.0
# A file that has not arrived by then fails the health check.
_PATIENCE_SECONDS = 10.0
# A decline for these reasons says nothing of the silo's data. It may be why the audit lacks the model too.
_ABOUT_THE_FILE = (*get_args(records.TransferFault), "too-large")
_MOST_FINDINGS = 1000
_WITHOUT_LOCAL_MODELS = ("model-missing", "aggregate", "exclusion", "payload")


def require_not_stopped(config: NodeConfig) -> None:
    """Raise `AuditStop` if this silo has stopped on a proof or a fork before. It needs no gateway to know that."""
    if (earlier := SiloAudit.all_in(config.home).get(config.name)) and earlier.stopped:
        file = SiloAudit.path(config.home, config.name)
        raise AuditStop(f"{earlier.stopped} It found that in an earlier start, and wrote it in {file}.")


class _LiveReport(AuditReport):
    """Also lists each check that could not be made as it comes. Under `keep_models`, `unchecked` holds them back."""

    def __init__(self) -> None:
        super().__init__()
        self.newly_unchecked: list[Finding] = []

    def add(self, *findings: Finding) -> None:
        before = len(self.unchecked)
        super().add(*findings)
        self.newly_unchecked += self.unchecked[before:]


class OwnAudit(LedgerFollower):
    """Keeps the ledger and the public files in the silo's folder, and runs the checks of `audit` on them.

    It runs only built-in rules. `servers` are the places at which the server may be.
    """

    def __init__(
        self,
        config: NodeConfig,
        gateway: RetryingGatewayClient,
        series: str,
        status: Status,
        exchange: Exchange,
        servers: Iterable[Remote],
    ) -> None:
        super().__init__(config, gateway, series, status)
        self._name, self._exchange = config.name, exchange
        self._servers = servers
        self._owner_key = next(iter(self._servers)).public_key
        self._files, self._selection = ServersFiles(config), Selection()
        self._report, self._state = _LiveReport(), SiloAudit()
        earlier = SiloAudit.all_in(config.home).get(config.name)
        self._missing = set(earlier.missing if earlier else ())
        self._checked_before = earlier.blocks if earlier else 0
        source = BlockSource(lambda: verified_blocks(config.home), Scope([series]))
        self._audit = LedgerAudit(config.home, source, Supplied({}, None), self._report)
        #: By task and round: the block, the id and the model of its global record.
        self._opened: dict[tuple[str, int], tuple[int, str, str]] = {}
        self._findings_seen = 0
        self._logged: set[Finding] = set()
        self._unchecked: Counter[str] = Counter()
        self._written: tuple[object, ...] = ()

    def sharing_downloads(self, exchange: Exchange) -> Exchange:
        """Return the exchange for the silo's training, which then needs no second download of a global model."""
        return self._files.keeping(exchange)

    def before_submitting(self, fields: dict[str, Any]) -> None:
        """Wait until the audit has passed the global record that these fields answer."""
        super().before_submitting(fields)
        if fields.get("round_id") and fields.get("reason") not in _ABOUT_THE_FILE:
            place = fields["task_id"], fields["round_id"]
            self._require_passed(place, fields.get("global_tx_id"), fields.get("base_sha256"))

    def check_through(self, final: records.GlobalModel) -> None:
        """Wait until it has checked a finished task. A gateway cannot cut that short by saying that it has no more."""
        self.catch_up()
        self._require_passed((final.task_id, final.round_id), None, final.sha256)

    def _require_passed(self, place: tuple[str, int], tx_id: str | None, sha256: str | None) -> None:
        """Wait for the global record of this task and round, which must be the one that the silo was shown."""

        def has_passed() -> bool:
            return place in self._opened and self._opened[place][0] < self.height

        if not self.wait_until(has_passed, _PATIENCE_SECONDS):
            self._status.set_trouble("answer", f"it waits for its audit to reach round {place[1]}")
            if not self.wait_until(has_passed):
                raise RunFailed(f"it ended before it had checked the opening of round {place[1]}")
            self._status.set_trouble("answer", None)
        _, kept_id, kept_model = self._opened[place]
        if tx_id not in (None, kept_id) or sha256 not in (None, kept_model):
            self._fail(
                AuditStop(
                    f"it stops at a fork. For round {place[1]}, the gateway showed it a global record that "
                    f"{SERVER} has signed, and that is not the one in {self._home.ledger}."
                )
            )
            self.raise_if_stopped()

    def _take(self, block: VerifiedBlock) -> None:
        entries = self._audit.replay(block)
        for entry in entries:
            if not (entry.refusal or entry.invalid):
                self._note(entry)
        with reporting_failure(self._report):
            self._audit.check(entries)
        self._state.blocks = self._report.checked["blocks"] = block.number + 1
        self._judge()

    def _note(self, entry: Entry) -> None:
        """Fetch the public files that a record names, and note a round's opening."""
        record = entry.transaction.record
        if isinstance(record, records.Task) and record.public_key != self._owner_key:
            raise AuditStop(f"it stops, since {record.task_id} in block {entry.block} is not its owner's task.")
        for file in self._selection.add(entry.signed):
            if not file.is_held_by_default:
                self._state.left_out += [file.sha256] * (record.node_id == SERVER)
            elif not self._files.path(file.sha256).exists():
                self._fetch(file, entry)
        if isinstance(record, records.GlobalModel):
            self._opened[record.task_id, record.round_id] = entry.block, entry.transaction.tx_id, record.sha256
            self._state.task_id, self._state.round_id = record.task_id, record.round_id - 1

    def _fetch(self, file: NamedFile, entry: Entry) -> None:
        """Keep trying, so that a server gains nothing by holding back the file that would show it up."""
        started, pause = time.monotonic(), 0.05
        while why := self._try_to_fetch(file, entry):
            if time.monotonic() - started > _PATIENCE_SECONDS:
                what = f"the {file.kind} {file.sha256[:12]} of block {entry.block}"
                self._status.set_trouble("audit", f"it answers no round until {SERVER} hands over {what}: {why}")
            self._pause(pause := min(2 * pause, _LONGEST_PAUSE))
        self._status.set_trouble("audit", None)

    def _try_to_fetch(self, file: NamedFile, entry: Entry) -> str | None:
        """Return why it must try again, if it must."""
        record, block, why = entry.transaction.record, entry.block, None
        if block < self._checked_before and file.sha256 in self._missing:
            return None
        task = self._selection.tasks[record.task_id]
        for server in self._servers:
            try:
                if self._files.fetch(self._exchange, self._gateway.signer, server, task, block, file.sha256):
                    return None
            except UnusableModel as error:
                why = str(error)
                continue
            # This record's round counts, or an old record with the same digest would excuse a new file.
            if file.kind != "disputed-vector" and not self._is_pruned(file, task, getattr(record, "round_id", None)):
                return "it says that it has no such file"
            self._missing.add(file.sha256)
            return None
        return why

    def _is_pruned(self, file: NamedFile, task: records.Task, round_id: int | None) -> bool:
        """Whether the round has opened before which the task lets its server delete this file."""
        if task.keep_models == "all" or round_id is None:
            return False
        made_in = round_id - (file.kind in ("server-model", "scores"))
        query = {"task_id": task.task_id, "round_id": made_in + task.keep_models + 1, "role": "global"}
        try:
            return bool(self._gateway.call("metadataGet", **query)["records"])
        except Refusal as refusal:  # It was never in that task, and trains in none of its rounds.
            return refusal.reason == "not-a-member"

    def _judge(self) -> None:
        """Log what is new in the report. Raise at a proof against the server or the ledger."""
        report = self._report
        found = [finding for finding in report.findings[self._findings_seen :] if finding not in self._logged]
        self._findings_seen = len(report.findings)
        unchecked, report.newly_unchecked = report.newly_unchecked, []
        self._logged.update(found)
        for finding in found:
            self._status.log(f"audit: {_describe(finding)}")
        for finding in found:
            if finding.kind == "proof" and finding.node_id in (None, SERVER):
                raise self._stop_for(finding)
        if report.unchecked and (last := report.unchecked[-1]).code == "audit-failed":
            raise RunFailed(f"{last.message} To take part without an audit, set `audit: false`.")
        for finding in unchecked:
            self._unchecked[finding.code] += 1
            task = self._selection.tasks.get(finding.task_id or "")
            if task and not task.secure and finding.code in _WITHOUT_LOCAL_MODELS:
                why = "the task has no secure aggregation, so a silo can recompute no average."
                self._status.log_change(f"plain {task.task_id}", f"audit: {why} It checks the records.")
            elif self._unchecked[finding.code] == 1:
                self._status.log(f"audit: {_describe(finding)}")

    def _stop_for(self, proof: Finding) -> Exception:
        if proof.code == "model-damaged":
            return DamagedLedger(f"in {self._home.path}, {proof.message} Delete that file, and start again.")
        return AuditStop(f"it stops on a {_describe(proof)} The evidence: fedwitness audit {self._home.path}")

    def _after_storing(self) -> None:
        state, report = self._state, self._report
        kinds = Counter[str](proof=0, suspicion=0)
        if (now := (state.task_id, state.round_id, len(report.findings), len(self._missing))) != self._written:
            self._written = now
            kinds.update(finding.kind for finding in report.findings)
            self._status.set_audit(state.round_id, {**kinds, "unchecked": self._unchecked.total()})
            self._write()

    def _end(self) -> None:
        if self.height:
            with reporting_failure(self._report):
                self._audit.end()
            # The end takes some suspicions back, and lists again what was unchecked.
            self._findings_seen, self._report.newly_unchecked = 0, []
            try:
                self._judge()
            except AuditStop as stop:
                self._fail(stop)
            self._write()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, AuditStop) and not self._failure:
            self._state.stopped = str(error)
            self._write()
        super()._fail(error)

    def _write(self) -> None:
        findings = sorted(self._report.findings, key=lambda finding: finding.kind != "proof")
        self._state.findings, self._state.unchecked = findings[:_MOST_FINDINGS], dict(self._unchecked)
        self._state.missing = sorted(self._missing)
        self._state.write(self._home, self._name)


def _describe(finding: Finding) -> str:
    whom = finding.node_id or "the ledger"
    what = {"proof": f"proof against {whom}", "suspicion": f"suspicion of {whom}"}.get(finding.kind, finding.kind)
    where = [f"round {finding.round_id}"] * bool(finding.round_id) + [f"block {finding.block}"] * bool(finding.block)
    return f"{what} ({', '.join([finding.code, *where])}): {finding.message}"
