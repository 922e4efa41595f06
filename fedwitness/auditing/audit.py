"""`fedwitness.audit`: one pass over the blocks, through every level."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..errors import InputError
from ..run_folder import PathLike, RunFolder
from ..stored_ledger import task_in_scope, verified_blocks
from .anchoring import Witness, read_anchors, read_checkpoint
from .files import ModelFiles
from .findings import AuditReport, Place
from .history import replay
from .refusals import Refusals
from .replays import Supplied
from .task_audit import TaskAudit


def audit(
    run: PathLike,
    checkpoint: PathLike | None = None,
    *,
    anchor: str | None = None,
    rpc: Any = None,
    network: PathLike | None = None,
    rules: Sequence[str] = (),
    secret: PathLike | None = None,
) -> AuditReport:
    """Audit a run folder.

    Only a `checkpoint` kept elsewhere, or one that the account `anchor` sent to the EVM node `rpc`, can show
    a history cut short or signed anew. With `network`, the blocks come from that live Fabric channel.

    `rules` are the aggregators, defences and selectors of your own that it may run, as `file.py:Object` or by their
    installed names. `secret` is the file from which the server drew its privacy noise.
    """
    folder, report = RunFolder.existing(run), AuditReport()
    supplied, witnesses = Supplied.read(rules, secret), []
    if checkpoint is not None:
        witnesses.append(Witness("The checkpoint", [read_checkpoint(checkpoint)], report))
    if anchor is not None:
        witnesses.append(Witness(f"An anchor from {anchor}", read_anchors(anchor, rpc), report))
    elif rpc is not None:
        raise InputError("--rpc needs --anchor, the address of the account whose anchors you trust")
    channel = None if network is None else Path(network)
    blocks = _witnessed(verified_blocks(folder, channel), witnesses, report, is_live=channel is not None)
    files = ModelFiles(folder, report)
    try:
        _audit_tasks(blocks, task_in_scope(folder), files, supplied, report)
    except BrokenChain as damage:
        place = Place(report, block=damage.block)
        place.prove(damage.code, None, _in_words(damage))
        place.cannot_check("after-damage", None, "Nothing from the damage on can be trusted, so it was not read.")
    files.check_the_rest()
    if channel:
        Place(report).note("live-channel", None, "The blocks came from the channel. Those in ledger/ were not read.")
    return report


def chain_damage(folder: RunFolder, checkpoints: Sequence[Checkpoint]) -> str | None:
    """The level `chain` alone: what is wrong with the blocks, in words, if anything is."""
    report = AuditReport()
    witnesses = [Witness("The run's checkpoint", checkpoints, report)] if checkpoints else []
    try:
        for _ in _witnessed(verified_blocks(folder), witnesses, report):
            pass
    except BrokenChain as damage:
        return _in_words(damage)
    return report.findings[0].message if report.findings else None


def _audit_tasks(
    blocks: Iterator[VerifiedBlock],
    scope: str | None,
    files: ModelFiles,
    supplied: Supplied,
    report: AuditReport,
) -> None:
    tasks: dict[str, TaskAudit] = {}
    refusals = Refusals(report)
    for entry in replay(blocks, scope):
        record = entry.transaction.record
        if refusals.sets_aside(entry):
            continue
        if isinstance(record, records.Task):
            tasks[record.task_id] = TaskAudit(record, files, supplied, report)
        else:
            tasks[record.task_id].see(record, entry.block)
    refusals.see_end()
    for task in tasks.values():
        task.conclude()
    report.tasks = list(tasks)
    for task_id in (task_id for task_id, task in tasks.items() if not task.finished):
        message = f"Task {task_id} has not finished: it is running, was stopped, or lost its last blocks."
        Place(report).note("unfinished", None, message)
    if not tasks:
        Place(report).cannot_check("no-task", None, f"The ledger holds no task{f' {scope}' if scope else ''} to check.")


def _witnessed(
    blocks: Iterator[VerifiedBlock], witnesses: list[Witness], report: AuditReport, is_live: bool = False
) -> Iterator[VerifiedBlock]:
    for block in blocks:
        report.checked.update(blocks=1, transactions=len(block.transactions))
        for witness in witnesses:
            witness.see(block)
        yield block
    for witness in witnesses:
        witness.see_end(is_live=is_live)


def _in_words(damage: BrokenChain) -> str:
    return f"{'The ledger' if damage.block is None else f'Block {damage.block}'} is damaged: {damage}."
