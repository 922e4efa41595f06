"""`fedwitness.audit`: verifies the blocks in one pass, and hands their records to the checks."""

import errno
import mmap
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..errors import InputError
from ..runs.entries import Entry
from ..runs.evidence_manifest import Manifest
from ..runs.folder import PathLike, RunFolder
from ..runs.stored_ledger import verified_blocks
from ..settings.groups import PlugIn
from .anchoring import CheckpointComparison, read_anchors, read_checkpoint
from .checks.base import Check
from .findings import AuditReport, Location
from .ledger_audit import LedgerAudit
from .left_out import merge_left_out
from .sources import BlockSource, block_source, folder_to_audit
from .supplied import Supplied

CODES = ("after-damage", "audit-failed", "no-task", "live-channel", "left-out", "shared-channel")

# What the largest block needs, read and parsed.
_SPARE_BYTES = 256 * 2**20


class Inquiry(Protocol):
    """What disclosures add to an audit. It trains models, which the audit itself never does."""

    def check(self) -> Check:
        """Return a new check, for one task."""

    def conclude(self, report: AuditReport) -> None:
        """Say who is cleared, once the whole history has been read."""


def audit(
    run: PathLike | None = None,
    checkpoint: PathLike | None = None,
    *,
    anchor: str | None = None,
    rpc: Any = None,
    network: PathLike | None = None,
    task: str | None = None,
    rules: Sequence[str | PlugIn] = (),
    secret: PathLike | None = None,
    see: Callable[[Entry], None] = lambda entry: None,
    inquiry: Inquiry | None = None,
    verified: Sequence[VerifiedBlock] | None = None,
) -> AuditReport:
    """Audit a run folder or an evidence folder.

    Only a `checkpoint` kept elsewhere, or one that the account `anchor` sent to the EVM node `rpc`, can show
    a history cut short or signed anew. With `network`, the blocks come from that live Fabric channel, and
    the folder is needed only for its nodes/. `task` then chooses one of the channel's tasks.

    `rules` are the plug-ins of your own that it may run, such as an aggregator or an algorithm, as `file.py:Object` or
    by their installed names. `secret` is the file from which the server drew its privacy noise. `see` is called with
    each transaction that counts. `verified` stands in for the folder's blocks, for a caller that has read them.

    Bad input raises `InputError`. Any other failure of the audit itself is entered as unchecked.
    """
    folder, report = folder_to_audit(run, network), AuditReport()
    channel = None if network is None else Path(network).expanduser()
    with reporting_failure(report):
        manifest = Manifest.of(folder)
        supplied, comparisons = Supplied.read(rules, secret), read_comparisons(checkpoint, anchor, rpc, report)
        source = block_source(
            folder, channel, task, [kept for comparison in comparisons for kept in comparison.checkpoints]
        )
        if verified is not None:
            source = BlockSource(lambda: iter(verified), source.scope)
        further = [inquiry.check] if inquiry else []
        with closing(LedgerAudit(folder, source, supplied, report, see, further)) as ledger_audit:
            with reporting_damage(report):
                for block in compared_blocks(source.read(), comparisons, report, is_live=channel is not None):
                    ledger_audit.add(block)
                ledger_audit.end()
                if inquiry:
                    inquiry.conclude(report)
            ledger_audit.files.check_the_rest()
        merge_left_out(folder, manifest, report)
        if channel:
            _note_channel(source, report)
    return report


@contextmanager
def reporting_failure(report: AuditReport) -> Iterator[None]:
    """Enter any failure of the audit itself as unchecked. Bad input still raises."""
    try:
        yield
    except (InputError, KeyboardInterrupt):
        raise
    except BaseException as error:  # A user's rule may raise anything, and so may a library that is out of memory.
        _report_failure(error, report)


@contextmanager
def reporting_damage(report: AuditReport) -> Iterator[None]:
    """Enter a broken chain as a proof against whoever kept it."""
    try:
        yield
    except BrokenChain as damage:
        _report_damage(damage, report)


def chain_damage(
    folder: RunFolder,
    checkpoints: Sequence[Checkpoint],
    network: Path | None = None,
    blocks: Iterable[VerifiedBlock] | None = None,
) -> str | None:
    """Verify only the blocks, and return what is wrong with them in words, if anything is.

    `blocks` stands in for `verified_blocks`, for a caller that reads them anyway.
    """
    report, blocks = AuditReport(), blocks or verified_blocks(folder, network)
    name = "The export" if network else "The run's checkpoint"
    comparisons = [CheckpointComparison(name, checkpoints, report)] if checkpoints else []
    try:
        for _ in compared_blocks(iter(blocks), comparisons, report, is_live=network is not None):
            pass
    except BrokenChain as damage:
        return damage_in_words(damage)
    return next((finding.message for finding in (*report.findings, *report.unchecked)), None)


def read_comparisons(
    checkpoint: PathLike | None, anchor: str | None, rpc: Any, report: AuditReport
) -> list[CheckpointComparison]:
    """Return a comparison for the checkpoint, and one for the anchors, as far as they are given."""
    comparisons = []
    if checkpoint is not None:
        comparisons.append(CheckpointComparison("The checkpoint", [read_checkpoint(checkpoint)], report))
    if anchor is not None:
        comparisons.append(CheckpointComparison(f"An anchor from {anchor}", read_anchors(anchor, rpc), report))
    elif rpc is not None:
        raise InputError("--rpc needs --anchor, the address of the account whose anchors you trust")
    return comparisons


def _report_damage(damage: BrokenChain, report: AuditReport) -> None:
    # Protobuf and OpenSSL report a failed allocation as bad data. This raises unless there was memory to spare.
    mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    report.current_task = None
    at = Location(block=damage.block)
    report.add(
        at.proof(damage.code, None, damage_in_words(damage)),
        at.unchecked("after-damage", None, "Nothing from the damage on can be trusted, so it was not read."),
    )


def _report_failure(error: BaseException, report: AuditReport) -> None:
    traceback.clear_frames(error.__traceback__)  # They may hold the memory that is needed now.
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        why = "It ran out of memory"
    else:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        why = f"{type(error).__name__} in {Path(frame.f_code.co_filename).name}, line {line}: {error}"
    report.current_task = None
    message = f"The audit itself failed after {report.checked['blocks']} blocks, and checked no more. {why:.1000}."
    report.add(Location().unchecked("audit-failed", None, message))


def _note_channel(source: BlockSource, report: AuditReport) -> None:
    message = "The blocks came from the channel, and not from a ledger/."
    if source.scope is None and len(report.tasks) > 1:
        message += f" All its tasks were audited: {', '.join(report.tasks)}. Choose one with --task."
    report.add(Location().note("live-channel", None, message))


def compared_blocks(
    blocks: Iterator[VerifiedBlock],
    comparisons: Sequence[CheckpointComparison],
    report: AuditReport,
    is_live: bool = False,
) -> Iterator[VerifiedBlock]:
    """Yield the blocks, while counting them in `report` and comparing them with the checkpoints."""
    for block in blocks:
        report.checked.update(blocks=1, transactions=len(block.transactions))
        for comparison in comparisons:
            comparison.add(block)
        yield block
    for comparison in comparisons:
        comparison.end(is_live=is_live)


def damage_in_words(damage: BrokenChain) -> str:
    """Return a sentence that says where and how the chain is broken."""
    return f"{'The ledger' if damage.block is None else f'Block {damage.block}'} is damaged: {damage}."
