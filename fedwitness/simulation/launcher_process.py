"""Starts the launcher in a process group of its own, and makes sure that the group ends.

This module imports next to nothing, since a run's start waits for it.
"""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Imports make next to no garbage, so the launcher looks for none until it forks.
_PROGRAM = "import gc; gc.disable(); from fedwitness.simulation.launcher import main; main()"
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
    """The launcher's process. It starts at once, imports what every run needs, and then waits for its folder."""

    def __init__(self) -> None:
        # Every process inherits `held`, so `exit_pipe` reads as closed when the last of them ends.
        (self.exit_pipe, held), (failures, failing) = os.pipe(), os.pipe()
        self.control, launchers_end = socket.socketpair()
        for end in failures, failing:
            os.set_blocking(end, False)
        self._failures = open(failures, "rb")  # noqa: SIM115
        environment = {k: v for k, v in python_environment().items() if not k.startswith("FEDWITNESS_EVM_")}
        with open(held, "wb"), open(failing, "wb"), launchers_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, str(failing)],
                stdin=launchers_end.fileno(),
                stdout=2,  # What a plug-in prints must not land in the JSON on standard output.
                pass_fds=(held, failing),
                env=environment | _FORK_SETTINGS,
                start_new_session=True,  # Ctrl-C reaches the runner alone, which then ends the others in order.
            )

    def end(self, timeout: float = _SHUTDOWN_SECONDS) -> list[bytes]:
        """End the process group, by force after `timeout` seconds. Returns the lines that report failures."""
        self.control.close()
        _is_closed(self.exit_pipe, timeout)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        _is_closed(self.exit_pipe, _SHUTDOWN_SECONDS)
        self.process.wait()
        os.close(self.exit_pipe)
        with self._failures:
            return self._failures.readlines()

    def has_ended(self) -> bool:
        """Whether it has ended, after waiting a moment for that."""
        return self.process.poll() is not None or _is_closed(self.exit_pipe, _POLL_SECONDS)


_started_early: list[LauncherProcess] = []


@contextmanager
def early_launcher() -> Iterator[None]:
    """Start the launcher now, so that it imports torch while the block still checks the scenario."""
    _started_early.append(LauncherProcess())
    try:
        yield
    finally:
        end_early_launcher()


def end_early_launcher() -> None:
    """End a launcher that was started early and has not been given a run."""
    while _started_early:
        _started_early.pop().end(0)


def take_launcher() -> LauncherProcess:
    """Return the launcher that was started early, or else a new one."""
    return _started_early.pop() if _started_early else LauncherProcess()


def python_environment() -> dict[str, str]:
    """Return the environment for a process that must import what this one can, and compute on one thread."""
    # With a fixed hash seed, a plug-in that loops over a set repeats too.
    fixed = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(_import_path())}
    return {"TF_CPP_MIN_LOG_LEVEL": "2"} | dict(os.environ) | dict.fromkeys(_THREAD_SETTINGS, "1") | fixed


def _import_path() -> list[str]:
    """Return this process's import path with the user's folder last, where its files shadow no library."""
    first, *rest = (os.path.abspath(entry) for entry in sys.path)
    return [first, *rest] if sys.flags.safe_path else [*rest, first]


def _is_closed(pipe: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(1000 * seconds))
