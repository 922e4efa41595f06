"""Starts the launcher in a process group of its own, and makes sure that the group ends.

This module imports next to nothing, since a run's start waits for it.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from ..errors import RunFailed
from .fork_server import ForkedProcess, ForkServer, is_readable

_MODULE = "fedwitness.simulation.launcher"
# Imports make next to no garbage, so the launcher looks for none until it forks.
_PROGRAM = f"import gc; gc.disable(); from {_MODULE} import main; main()"
_POLL_SECONDS = 0.05
_SHUTDOWN_SECONDS = 5.0
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_FORK_SETTINGS = {
    # Or torch.cuda.is_available() starts the driver, and no process that is forked afterwards can use a GPU.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # Or macOS aborts a child at its first use of Objective-C if the parent ever had a second thread.
    # The launcher's have ended when it forks.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}


class LauncherProcess:
    """The launcher's process. It starts at once, imports what every run needs, and then waits to be told its job.

    With a `server`, it is a fork of that one, and else a new interpreter.
    """

    def __init__(self, server: ForkServer | None = None) -> None:
        # Every process inherits `held`, so `exit_pipe` reads as closed when the last of them ends.
        (self.exit_pipe, held), (failures, failing) = os.pipe(), os.pipe()
        self.control, launchers_end = socket.socketpair()
        for end in failures, failing:
            os.set_blocking(end, False)
        self._failures = open(failures, "rb")  # noqa: SIM115
        environment = {k: v for k, v in python_environment().items() if not k.startswith("FEDWITNESS_EVM_")}
        with open(held, "wb"), open(failing, "wb"), launchers_end:
            # What a plug-in prints must not land in the JSON on standard output.
            streams = launchers_end.fileno(), 2, 2
            self.process = _start(server, streams, (failing, held), environment | _FORK_SETTINGS)

    def launch(self, folder: str, journal: int, lock: int) -> None:
        """Have it launch the run in `folder`."""
        shared_data = _shared_data.get()
        self._tell({"folder": folder}, [journal, lock] + ([] if shared_data is None else [shared_data]))

    @contextmanager
    def serving(self, modules: Sequence[str] = ()) -> Iterator[ForkServer]:
        """Make it a fork server for the block, once it has imported torch and `modules`."""
        ours, theirs = socket.socketpair()
        try:
            with ours:
                with theirs:
                    self._tell({"modules": modules}, [theirs.fileno()])
                yield ForkServer(ours)
        finally:
            for failure in filter(bytes.strip, self.end(0)):
                raise RunFailed(json.loads(failure)["message"])

    def end(self, timeout: float = _SHUTDOWN_SECONDS) -> list[bytes]:
        """End the process group, by force after `timeout` seconds. Returns the lines that report failures."""
        self.control.close()
        is_readable(self.exit_pipe, timeout)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        is_readable(self.exit_pipe, _SHUTDOWN_SECONDS)
        self.process.wait()
        os.close(self.exit_pipe)
        with self._failures:
            return self._failures.readlines()

    def has_ended(self) -> bool:
        """Whether it has ended, after waiting a moment for that."""
        return self.process.poll() is not None or is_readable(self.exit_pipe, _POLL_SECONDS)

    def _tell(self, job: Mapping[str, object], descriptors: Sequence[int]) -> None:
        with suppress(BrokenPipeError):
            socket.send_fds(self.control, [json.dumps(job).encode()], descriptors)


_started_early: list[LauncherProcess] = []
_server: ContextVar[ForkServer | None] = ContextVar("server", default=None)
_shared_data: ContextVar[int | None] = ContextVar("shared_data", default=None)


@contextmanager
def launchers_from(server: ForkServer, shared_data: int | None = None) -> Iterator[None]:
    """Have `server` fork the launchers of this block. `shared_data` is the file that `load_shared` takes."""
    tokens = _server.set(server), _shared_data.set(shared_data)
    try:
        yield
    finally:
        _server.reset(tokens[0])
        _shared_data.reset(tokens[1])


@contextmanager
def early_launcher() -> Iterator[None]:
    """Start the launcher now, so that it imports torch while the block still checks the scenario."""
    _started_early.append(LauncherProcess())
    try:
        yield
    finally:
        while _started_early:
            _started_early.pop().end(0)


def take_launcher() -> LauncherProcess:
    """Return the launcher that was started early, or else a new one."""
    return _started_early.pop() if _started_early else LauncherProcess(_server.get())


def python_environment() -> dict[str, str]:
    """Return the environment for a process that must import what this one can, and compute on one thread."""
    # With a fixed hash seed, a plug-in that loops over a set repeats too.
    fixed = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(_import_path())}
    return {"TF_CPP_MIN_LOG_LEVEL": "2"} | dict(os.environ) | dict.fromkeys(_THREAD_SETTINGS, "1") | fixed


def _import_path() -> list[str]:
    """Return this process's import path with the user's folder last, where its files shadow no library."""
    first, *rest = (os.path.abspath(entry) for entry in sys.path)
    return [first, *rest] if sys.flags.safe_path else [*rest, first]


def _start(
    server: ForkServer | None, streams: Sequence[int], descriptors: Sequence[int], environment: Mapping[str, str]
) -> subprocess.Popen[bytes] | ForkedProcess:
    """Start a launcher in a session of its own, so that Ctrl-C reaches the runner alone."""
    if server:
        return server.start(_MODULE, streams, descriptors, environment)
    command = [sys.executable, "-P", "-u", "-c", _PROGRAM, *map(str, descriptors)]
    return subprocess.Popen(
        command, stdin=streams[0], stdout=streams[1], pass_fds=descriptors, env=environment, start_new_session=True
    )
