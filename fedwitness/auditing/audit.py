"""`fedwitness.audit`: one pass over the blocks, through every level."""

from collections.abc import Iterator

from fedwitness.chaincode import records
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..run_folder import PathLike, RunFolder
from .anchoring import Anchor, read_checkpoint
from .files import ModelFiles
from .findings import AuditReport, Place
from .history import Entry, blocks_of, replay
from .task_audit import TaskAudit


def audit(run: PathLike, checkpoint: PathLike | None = None) -> AuditReport:
    """Audit a run folder. Only `checkpoint`, kept elsewhere, can show a history cut short or signed anew."""
    folder = RunFolder.existing(run)
    report = AuditReport()
    anchor = None if checkpoint is None else Anchor(read_checkpoint(checkpoint), report)
    files = ModelFiles(folder, report)
    tasks: dict[str, TaskAudit] = {}
    try:
        for entry in replay(_counted(blocks_of(folder), anchor, report)):
            record = entry.transaction.record
            if entry.refusal:
                _report_refused(entry, report)
            elif isinstance(record, records.Task):
                tasks[record.task_id] = TaskAudit(record, files, report)
            else:
                tasks[record.task_id].see(record, entry.block)
    except BrokenChain as damage:
        place = Place(report, block=damage.block)
        subject = "The ledger" if damage.block is None else f"Block {damage.block}"
        place.prove(damage.code, None, f"{subject} is damaged: {damage}.")
        place.cannot_check(
            "after-damage", None, "Nothing from the damage on can be trusted, so it was not read."
        )
    else:
        report.unfinished_tasks = [task_id for task_id, task in tasks.items() if not task.finished]
        if not tasks:
            Place(report).cannot_check(
                "no-task", None, "The ledger holds no task, so there is nothing to check."
            )
    files.check_the_rest()
    return report


def _counted(
    blocks: Iterator[VerifiedBlock], anchor: Anchor | None, report: AuditReport
) -> Iterator[VerifiedBlock]:
    for block in blocks:
        report.checked.update(blocks=1, transactions=len(block.transactions))
        if anchor:
            anchor.see(block)
        yield block
    if anchor:
        anchor.see_end()


def _report_refused(entry: Entry, report: AuditReport) -> None:
    """The ledger let it in. Its signer may be blameless: an honest record can be late, or be moved."""
    assert entry.refusal
    record, method = entry.transaction.record, entry.transaction.envelope["method"]
    place = Place(report, getattr(record, "round_id", None), entry.block)
    message = f"The ledger holds a {method} of {record.node_id} that the contract refuses: {entry.refusal}."
    if entry.refusal.reason == "duplicate":
        place.prove("duplicate-transaction", None, message)
    elif report.checked["refused"]:
        # It may only follow from the first, as every later round does from a round that was cut out.
        place.cannot_check("after-refusal", None, message)
    else:
        place.prove("refused-transaction", None, message)
        report.checked["refused"] += 1
