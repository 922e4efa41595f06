"""`fedwitness.evidence`: verifies a run's ledger and files, and copies those that an auditor needs."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.exchange.store import models_folder
from fedwitness.fl_nodes.history import Signed
from fedwitness.ledger_gateway.ledger import BrokenChain

from ..auditing.anchoring import CheckpointComparison, read_checkpoint
from ..auditing.audit import compared_blocks, damage_in_words
from ..auditing.files import ModelFiles
from ..auditing.findings import AuditReport, Location
from ..errors import DamagedLedger, InputError
from ..runs.entries import replay
from ..runs.evidence_manifest import ListedFile, Manifest
from ..runs.folder import PathLike, RunFolder, write_json
from ..runs.new_folder import new_folder, require_new_folder
from ..runs.stored_ledger import copy_blocks, current_checkpoint, shows_others, tasks_in_scope, verified_blocks
from ..version import __version__
from .declared_privacy import declared_privacy
from .notices import notices
from .selection import NamedFile, Selection
from .sources import require_servers_folder, source_folders

_ON_FABRIC = (
    "The ledger has the Fabric channel's configuration and every block's header. Other tasks' and chaincodes' "
    "transactions were taken out."
)
_OLD_CHECKPOINT = (
    "The ledger is the whole Fabric channel from the task's first block to its last, with others' transactions. "
    "The run's checkpoint is from a release before 0.5.0, and can vouch only for whole blocks."
)


@dataclass(frozen=True)
class Evidence:
    """An evidence folder that was written. It can be passed wherever a run's folder can."""

    folder: Path
    manifest: Manifest

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness evidence --json` prints."""
        return self.manifest.model_dump(exclude_none=True) | {"folder": str(self.folder)}

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        lists = (f"{len(getattr(self.manifest, name))} {name}" for name in ("files", "left_out", "missing"))
        return f"<Evidence in {self.folder}: {', '.join(lists)}>"


def evidence(
    run: PathLike, out: PathLike, *, with_local_models: bool = False, ledger: PathLike | None = None
) -> Evidence:
    """Write what an auditor needs into `out`, a new or empty folder outside the run.

    It holds no client's own model unless `with_local_models` is true. For a deployed task, `run` is the server's
    folder and `ledger` the gateway's. Both may be in use.

    Raises `InputError` for bad input, and `DamagedLedger` if a block or a file was changed. Nothing is written then.
    """
    source, ledger_source = source_folders(run, ledger)
    folder = Path(out).expanduser()
    _require_usable_out(folder, source, ledger_source)
    if with_local_models and (earlier := Manifest.of(source)) and not earlier.with_local_models:
        raise InputError(f"{source.path} is evidence without local models. Name the run that it was written from.")
    with new_folder(folder, last="ledger") as draft:
        target = RunFolder(draft)
        selection = _copy_ledger(ledger_source, target)
        found = _intact_copies(selection, source)
        if ledger is not None:
            require_servers_folder(source, ledger_source, selection, found.keys())
        held, left_out, missing = [], [], []
        for file in selection.files.values():
            if not (with_local_models or file.is_held_by_default):
                left_out.append(_listed(file))
            elif file.sha256 in found and (copy := _copy_file(found[file.sha256], source, target)):
                held.append(_listed(file, path=copy.relative_to(target.path).as_posix(), size=copy.stat().st_size))
            else:
                missing.append(_listed(file))
        manifest = Manifest(
            written_by=f"fedwitness {__version__}",
            with_local_models=with_local_models,
            tasks=list(selection.tasks),
            checkpoint=current_checkpoint(target),
            privacy=declared_privacy(list(selection.tasks.values()), selection.privacy_records),
            notices=[
                *notices(selection, held, missing, with_local_models=with_local_models, source_has_files=bool(found)),
                *_channel_notices(target),
            ],
            files=held,
            left_out=left_out,
            missing=missing,
        )
        write_json(target.checkpoint, manifest.checkpoint.model_dump())
        manifest.write(target)
    return Evidence(folder, manifest)


def default_files(run: PathLike) -> dict[str, Path]:
    """Return, by digest, the run's files that an evidence folder holds by default, beside the whole ledger.

    It writes nothing, and hashes no file.
    """
    folder = RunFolder.existing(run)
    with _refusing_damage(folder):
        selection = _read_selection(folder)
    return {
        file.sha256: path
        for file in selection.files.values()
        if file.is_held_by_default
        for holder in reversed(file.holders)
        if (path := models_folder(folder.nodes, holder) / records.weights_file(file.sha256)).is_file()
    }


def _require_usable_out(out: Path, *sources: RunFolder) -> None:
    for source in sources:
        if out.resolve().is_relative_to(source.path.resolve()):
            raise InputError(
                f"--out: {out} is inside {source.path}, which has private files. Name a folder outside it."
            )
    require_new_folder(out)


def _copy_ledger(source: RunFolder, target: RunFolder) -> Selection:
    """Copy the blocks, and verify the copy, so that the selection is of exactly those blocks while the run goes on."""
    report = AuditReport()
    # The evidence gets a new checkpoint, which would hide a ledger that was cut short of this one.
    kept = read_checkpoint(source.checkpoint) if source.checkpoint.exists() else None
    comparisons = [CheckpointComparison("Its checkpoint.json", [kept], report)] if kept else []
    with _refusing_damage(source):
        copy_blocks(source, target, kept)
        selection = _read_selection(target, *comparisons)
    if report.findings:
        raise _damaged(source, report.findings[0].message)
    if not selection.tasks:
        raise InputError(f"the ledger in {source.path} holds no task yet")
    return selection


def _channel_notices(target: RunFolder) -> list[str]:
    if tasks_in_scope(target) is None:
        return []
    return [_OLD_CHECKPOINT if shows_others(target) else _ON_FABRIC]


def _read_selection(folder: RunFolder, *comparisons: CheckpointComparison) -> Selection:
    def accepted() -> Iterator[Signed[Any]]:
        blocks = compared_blocks(verified_blocks(folder), comparisons, AuditReport())
        for entry in replay(blocks, tasks_in_scope(folder)):
            if entry.refusal:
                raise BrokenChain("refused-transaction", entry.block, str(entry.refusal))
            if not entry.invalid:
                yield entry.signed

    return Selection(accepted())


def _intact_copies(selection: Selection, source: RunFolder) -> dict[str, Path]:
    """Return a path for each file that the source has. It hashes those left out too, or their damage would vanish."""
    report, found = AuditReport(), dict[str, Path]()
    with closing(ModelFiles(source, report)) as files:
        for file in selection.files.values():
            for copy in files.copies(file.sha256, file.holders):
                report.add(*files.damage(copy, Location()))
                if copy.is_intact:
                    found.setdefault(file.sha256, copy.path)
                elif copy.error and copy.path.exists():
                    raise InputError(f"cannot read {copy.path}: {copy.error}")
        files.check_the_rest()
    if report.findings:
        raise _damaged(source, report.findings[0].message)
    return found


def _copy_file(path: Path, source: RunFolder, target: RunFolder) -> Path | None:
    """Copy a file to the same place in `target`. Returns None if a live run has pruned it meanwhile."""
    copy = target.path / path.relative_to(source.path)
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        return shutil.copyfile(path, copy)
    except FileNotFoundError:
        return None


def _listed(file: NamedFile, path: str | None = None, size: int | None = None) -> ListedFile:
    return ListedFile(
        kind=file.kind,
        sha256=file.sha256,
        node_id=file.node_id,
        round_id=file.round_id,
        path=path,
        size=size,
        clients=records.in_node_order(file.clients) or None,
    )


@contextmanager
def _refusing_damage(source: RunFolder) -> Iterator[None]:
    try:
        yield
    except BrokenChain as damage:
        raise _damaged(source, damage_in_words(damage)) from None


def _damaged(source: RunFolder, why: str) -> DamagedLedger:
    return DamagedLedger(f"{source.path} is damaged, so no evidence was written. {why} Audit it.")
