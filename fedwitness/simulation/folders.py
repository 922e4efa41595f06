"""Creates a new run's folder, or opens one to resume, and holds its write lock."""

import itertools
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import BadSetting, InputError
from ..runs.folder import PathLike, RunFolder, replacing, write_json
from ..runs.locks import write_lock
from ..runs.repair import Repair
from ..scenarios.loading import Origin

# The processes of a run that was killed end within this time.
_LINGER_SECONDS = 8.0


def default_folders(origin: Origin) -> Iterator[Path]:
    """Yield folder names under runs/ to try, from the scenario's name and the time."""
    stem = f"runs/{Path(origin.label).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    return (Path(stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))


@contextmanager
def new_folder(
    out: PathLike | None, origin: Origin, scenario_text: str, repair: Repair | None
) -> Iterator[tuple[RunFolder, int]]:
    """Create a run's folder with its scenario.yaml, and yield it with its lock.

    If a `BadSetting` is raised inside before there is a ledger, the folder is removed again.
    """
    for path in [Path(out).expanduser()] if out is not None else default_folders(origin):
        with _writing_to(path):
            missing = [parent for parent in (path, *path.parents) if not parent.exists()]
            if not missing and (not path.is_dir() or any(path.iterdir())):
                continue
            path.mkdir(parents=True, exist_ok=True)
        # A debugger may hold the lock for a moment, to see whether the run is live.
        with write_lock(path, 0.2) as lock:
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
                    _remove_new_folder(folder, missing)
                raise
            return
    raise InputError(f"{out} already holds something, and a run never overwrites. Choose another --out.")


@contextmanager
def existing_folder(folder: RunFolder) -> Iterator[int]:
    """Lock the folder of a run that is to be resumed, and yield the lock."""
    if not folder.scenario.is_file():
        raise InputError(f"{folder.path} holds no run and no sweep. Name the folder that one of them wrote.")
    with write_lock(folder.path, _LINGER_SECONDS) as lock:
        if lock is None:
            raise InputError(f"{folder.path} is running, and only one process may write it")
        yield lock


@contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}. Choose another --out.") from None


def _remove_new_folder(folder: RunFolder, created: list[Path]) -> None:
    for file in folder.scenario, folder.repair, folder.journal:
        file.unlink(missing_ok=True)
    shutil.rmtree(folder.private / "objects", ignore_errors=True)
    with suppress(OSError):  # Another run may have come to share a parent.
        for path in folder.private, *created:
            path.rmdir()
