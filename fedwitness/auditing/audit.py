"""`fedwitness.audit`: one pass over the blocks, through every level."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..errors import InputError
from ..run_folder import PathLike, RunFolder
from ..stored_ledger import tasks_in_scope, verified_blocks
from .anchoring import Witness, read_anchors, read_checkpoint
from .files import ModelFiles
from .findings import AuditReport, Place
from .history import Entry, replay
from .refusals import Refusals
from .replays import Supplied
from .tasks import Tasks


def audit(
    run: PathLike,
    checkpoint: PathLike | None = None,
    *,
    anchor: str | None = None,
    rpc: Any = None,
    network: PathLike | None = None,
    rules: Sequence[str] = (),
    secret: PathLike | None = None,
    see: Callable[[Entry], None] = lambda entry: None,
) -> AuditReport:
    """Audit a run folder.

    Only a `checkpoint` kept elsewhere, or one that the account `anchor` sent to the EVM node `rpc`, can show
    a history cut short or signed anew. With `network`, the blocks come from that live Fabric channel.

    `rules` are the aggregators, defences and selectors of your own that it may run, as `file.py:Object` or by their
    installed names. `secret` is the file from which the server drew its privacy noise. `see` is shown each
    transaction that counts.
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
        scope = tasks_in_scope(folder)
        tasks = Tasks(files, supplied, report, lambda: replay(verified_blocks(folder, channel), scope))
        _audit_tasks(replay(blocks, scope), scope, tasks, see, report)
    except BrokenChain as damage:
        report.current_task = None
        place = Place(report, block=damage.block)
        place.prove(damage.code, None, _in_words(damage))
        place.cannot_check("after-damage", None, "Nothing from the damage on can be trusted, so it was not read.")
    files.check_the_rest()
    files.close()
    if channel:
        Place(report).note("live-channel", None, "The blocks came from the channel. Those in ledger/ were not read.")
    return report


def chain_damage(folder: RunFolder, checkpoints: Sequence[Checkpoint], network: Path | None = None) -> str | None:
    """The level `chain` alone: what is wrong with the blocks, in words, if anything is."""
    report = AuditReport()
    witnesses = (
        [Witness("The export" if network else "The run's checkpoint", checkpoints, report)] if checkpoints else []
    )
    try:
        for _ in _witnessed(verified_blocks(folder, network), witnesses, report, is_live=network is not None):
            pass
    except BrokenChain as damage:
        return _in_words(damage)
    return next((finding.message for finding in (*report.findings, *report.unchecked)), None)


def _audit_tasks(
    entries: Iterator[Entry], scope: list[str] | None, tasks: Tasks, see: Callable[[Entry], None], report: AuditReport
) -> None:
    refusals = Refusals(report)
    for entry in entries:
        report.current_task = entry.transaction.record.task_id
        if not refusals.sets_aside(entry) and tasks.see(entry):
            see(entry)
        report.current_task = None
    refusals.see_end()
    tasks.conclude()
    if not report.tasks or (scope and scope[-1] not in report.tasks):
        message = f"The ledger holds no task{f' {scope[-1]}' if scope else ''} to check."
        Place(report).cannot_check("no-task", None, message)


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
