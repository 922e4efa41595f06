"""Keeps a fork server for a script or notebook that makes several runs, so that each need not import torch again."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..plugins.imports import holds_libraries
from .fork_server import ForkServer, is_readable
from .launcher_process import LauncherProcess, launchers_from, python_environment

_THREAD = Path("/proc/thread-self")
_INHERITED_STATUS = ("Umask", "Uid", "Gid", "Groups", "CapEff", "Seccomp", "SigIgn", "Cpus_allowed")


class _Keeper:
    """Starts the server at a process's second run, so that a script with one run is left with no further process."""

    def __init__(self) -> None:
        self._lock, self._stack = threading.Lock(), ExitStack()
        self._process = os.getpid()
        self._state: object = None
        self._server: ForkServer | None = None
        self._users = 0
        atexit.register(self._close)

    @contextmanager
    def reused_imports(self) -> Iterator[None]:
        """Fork the block's launchers from the kept server, if they are then as new interpreters would be."""
        if not (server := self._take() if os.getpid() == self._process and _THREAD.is_dir() else None):
            yield
            return
        try:
            with launchers_from(server):
                yield
        finally:
            with self._lock:
                self._users -= 1

    def _take(self) -> ForkServer | None:
        with self._lock:
            has_died = self._server and is_readable(self._server.requests.fileno(), 0)
            if (state := _inherited_state()) != self._state or has_died:
                if not self._users:
                    self._close()
                    self._state = state
                return None
            self._server = self._server or self._stack.enter_context(LauncherProcess().serving())
            self._users += 1
            return self._server

    def _close(self) -> None:
        if os.getpid() == self._process:  # A fork of the user's must not end it.
            self._server = None
            self._stack.close()


def _inherited_state() -> object:
    """Return what a new interpreter would take from this thread, and the times that show a newly installed package."""
    status = [line for line in (_THREAD / "status").read_text().splitlines() if line.startswith(_INHERITED_STATUS)]
    limits = [(_THREAD / name).read_text() for name in ("limits", "cgroup") if (_THREAD / name).exists()]
    namespaces = list[str]()
    with suppress(OSError):  # Some sandboxes hide them.
        namespaces += sorted(map(os.readlink, (_THREAD / "ns").iterdir()))
    libraries = [os.stat(entry).st_mtime_ns for entry in sys.path if os.path.isdir(entry) and holds_libraries(entry)]
    errors = os.fstat(2)
    return python_environment(), os.nice(0), status, limits, namespaces, libraries, errors.st_dev, errors.st_ino


reused_imports = _Keeper().reused_imports
