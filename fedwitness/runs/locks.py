"""Lets another process see whether a run is live, pause it and stop it.

The first two use file locks, so neither outlasts a process that was killed.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import InputError, RunFailed
from .folder import PathLike, RunFolder

_STOP_SECONDS = 60


class Stopped(RunFailed):
    """A debugger ended the run, to restart it."""


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, kind)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may hold a copy of the descriptor.
        os.close(descriptor)


@contextmanager
def write_lock(path: Path, timeout: float = 0) -> Iterator[int | None]:
    """Lock a folder for its one writer. Yields the lock's descriptor, or None if it is not free within `timeout`."""
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        while True:
            with suppress(BlockingIOError):
                lock: int | None = stack.enter_context(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
                break
            if time.monotonic() >= deadline:
                lock = None
                break
            time.sleep(0.02)
        yield lock


def exclusive_lock(path: Path) -> AbstractContextManager[int]:
    """Hold an exclusive lock on `path`, waiting for it as long as it takes."""
    return _locked(path, fcntl.LOCK_EX)


def is_live(folder: RunFolder) -> bool:
    """Return whether a process holds the run's write lock."""
    with suppress(BlockingIOError), _locked(folder.path, fcntl.LOCK_SH | fcntl.LOCK_NB):
        return False
    return True


def is_paused(folder: RunFolder) -> bool:
    """Return whether a debugger keeps the run from closing its round. Only the run's owner can tell."""
    with suppress(OSError):
        with suppress(BlockingIOError), _locked(folder.private, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        with _locked(folder.private, fcntl.LOCK_SH | fcntl.LOCK_NB):  # Or it is the run itself that looks.
            return True
    return False


def await_started(run: PathLike) -> RunFolder:
    """Return the run's folder, after waiting for a live run that is still loading its data."""
    folder = RunFolder(Path(run).expanduser())
    while folder.path.is_dir() and not folder.ledger.is_dir() and is_live(folder):
        time.sleep(0.05)
    return RunFolder.existing(run)


@contextmanager
def paused(folder: RunFolder) -> Iterator[None]:
    """Keep a live run from closing its round. Several debuggers may do so at once.

    Only the run's owner can, as the lock is on private/.
    """
    try:
        with _locked(folder.private, fcntl.LOCK_SH):
            yield
    except PermissionError:
        raise InputError(f"only the user who started {folder.path} can pause it") from None


def wait_while_paused(folder: RunFolder) -> None:
    """Wait until no debugger pauses the run."""
    with exclusive_lock(folder.private):
        pass


def stop(folder: RunFolder, why: str) -> None:
    """Ask a live run to stop, and wait until it has ended and its folder is complete."""
    (draft := folder.private / "stop.part").write_text(why, encoding="utf-8", errors="replace")
    request, deadline = draft.replace(folder.stop_request), time.monotonic() + _STOP_SECONDS
    try:
        while is_live(folder):
            if time.monotonic() > deadline:
                raise RunFailed(f"{folder.path} did not stop within {_STOP_SECONDS} s")
            time.sleep(0.05)
    finally:
        request.unlink(missing_ok=True)


def raise_if_stopped(folder: RunFolder) -> None:
    """Raise `Stopped` if another process has asked this run to stop."""
    with suppress(FileNotFoundError):
        raise Stopped(folder.stop_request.read_text(encoding="utf-8"))
