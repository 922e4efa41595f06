"""Makes a folder a run's own: a new one, or one in which it goes on."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedwitness.fl_nodes.nodes.state import StateLost, kept_through

from ..auditing.continuity import require_uncut
from ..errors import BadSetting, DamagedLedger, InputError
from ..runs.folder import PathLike, RunFolder, replacing, write_json
from ..runs.locks import sole_writer
from ..runs.repair import Repair
from ..runs.results import read_metrics
from ..runs.stored_ledger import tasks_in_scope
from ..runs.timeline import Timeline
from ..scenarios.loading import Origin

# The processes of a run that was killed end within this time.
_LINGER_SECONDS = 8.0


def default_folders(origin: Origin) -> Iterator[Path]:
    stem = f"runs/{Path(origin.label).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    return (Path(stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))


@contextmanager
def new_folder(
    out: PathLike | None, origin: Origin, scenario_text: str, repair: Repair | None
) -> Iterator[tuple[RunFolder, int]]:
    """With its lock. After a `BadSetting` at the start, nothing of it is left."""
    for path in [Path(out).expanduser()] if out is not None else default_folders(origin):
        with _writing_to(path):
            missing = [parent for parent in (path, *path.parents) if not parent.exists()]
            if not missing and (not path.is_dir() or any(path.iterdir())):
                continue
            path.mkdir(parents=True, exist_ok=True)
        # It waits out a debugger's glance at the lock.
        with sole_writer(path, 0.2) as lock:
            if lock is None or any(path.iterdir()):
                continue
            folder = RunFolder(path)
            with _writing_to(path):
                if repair:  # First, or a kill in between would leave an ordinary run.
                    write_json(folder.repair, repair.model_dump())
                with replacing(folder.scenario) as draft:
                    draft.write_text(scenario_text, encoding="utf-8")
            try:
                yield folder, lock
            except BadSetting:
                if not folder.ledger.exists():
                    _undo(folder, missing)
                raise
            return
    raise InputError(f"{out} already holds something, and a run never overwrites. Choose another --out.")


@contextmanager
def old_folder(folder: RunFolder) -> Iterator[int]:
    if not folder.scenario.is_file():
        raise InputError(f"{folder.path} holds no run and no sweep. Name the folder that one of them wrote.")
    with sole_writer(folder.path, _LINGER_SECONDS) as lock:
        if lock is None:
            raise InputError(f"{folder.path} is running, and only one process may write it")
        yield lock


def require_resumable(folder: RunFolder) -> None:
    if not folder.ledger.exists():
        has_trained = folder.checkpoint.exists() or (folder.nodes.exists() and not folder.repair.exists())
        others = (path for path in folder.path.iterdir() if path not in (folder.scenario, folder.repair))
        if has_trained or (any(others) and not folder.private.exists()):
            raise InputError(f"{folder.path} holds no ledger/ to go on from. If it was moved, put it back.")
    elif not os.access(folder.journal, os.W_OK):
        raise InputError(
            f"{folder.path} cannot go on, as {folder.journal} is missing or is not yours. "
            "A run of an earlier release has none. Run its scenario.yaml anew, or put the file back from a backup."
        )
    try:
        kept_through(folder.memory, max(read_metrics(folder), default=0))
    except StateLost as error:
        raise InputError(f"{folder.path} cannot go on, since {error}") from None


def require_whole_ledger(folder: RunFolder, closed_rounds: int) -> None:
    """Going on would overwrite the checkpoint that shows a cut. A killed run has only its journal."""
    try:
        require_uncut(folder)
        # An export from Fabric may lag behind the journal.
        is_embedded = folder.ledger.exists() and tasks_in_scope(folder) is None
        if closed_rounds and is_embedded and (found := Timeline.read(folder).closed) < closed_rounds:
            raise DamagedLedger(f"It closed {closed_rounds} rounds and the ledger has {found}: its tail was cut.")
    except DamagedLedger as error:
        raise InputError(f"{folder.path} cannot go on. {error}") from None


@contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}. Choose another --out.") from None


def _undo(folder: RunFolder, created: list[Path]) -> None:
    for file in folder.scenario, folder.repair, folder.journal:
        file.unlink(missing_ok=True)
    with suppress(OSError):  # Another run may have come to share a parent.
        for path in folder.private, *created:
            path.rmdir()
