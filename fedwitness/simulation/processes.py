"""Starts the launcher in a process group of its own, and makes sure that the group ends."""

import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fedwitness.fl_nodes.events import Emit

from ..runs.events import ProcessFailed, SettingRefused
from ..runs.folder import RunFolder
from ..runs.journal import Journal, parse_events
from ..runs.locks import heed_stop

Failure = ProcessFailed | SettingRefused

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


class _Launcher:
    """Creating one starts the process, which imports what every run needs and then waits for its folder."""

    def __init__(self) -> None:
        # Every process inherits `held`, so `all_gone` reads as closed when the last of them ends.
        (self.all_gone, held), (failures, failing) = os.pipe(), os.pipe()
        self.lifeline, its_end = socket.socketpair()
        for end in failures, failing:
            os.set_blocking(end, False)
        self._failures = open(failures, "rb")  # noqa: SIM115
        environment = {k: v for k, v in python_environment().items() if not k.startswith("FEDWITNESS_EVM_")}
        with open(held, "wb"), open(failing, "wb"), its_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _PROGRAM, str(failing)],
                stdin=its_end.fileno(),
                stdout=2,  # What a plug-in prints must not land in the JSON on standard output.
                pass_fds=(held, failing),
                env=environment | _FORK_SETTINGS,
                start_new_session=True,  # Ctrl-C reaches the runner alone, which then ends the others in order.
            )

    def end(self, patience: float) -> Failure | None:
        """Gives the first failure that any process reported."""
        self.lifeline.close()
        _is_closed(self.all_gone, patience)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        _is_closed(self.all_gone, _SHUTDOWN_SECONDS)
        self.process.wait()
        os.close(self.all_gone)
        with self._failures:
            events = parse_events(self._failures.readlines(), "the launcher's pipe")
            return next((event for event in events if isinstance(event, Failure)), None)


_waiting: list[_Launcher] = []


@contextmanager
def head_start() -> Iterator[None]:
    """The launcher of a run inside this block starts now, while its scenario is still being checked."""
    _waiting.append(_Launcher())
    try:
        yield
    finally:
        end_head_start()


def end_head_start() -> None:
    while _waiting:
        _waiting.pop().end(0)


def run_processes(folder: RunFolder, lock: int, journal: Journal, on_event: Emit) -> Failure | None:
    """Returns, or raises, only when every process has ended and all its events are delivered. Gives the first failure.

    They all hold `lock`, so no other run starts in the folder while one of them lingers.
    """
    launcher = _waiting.pop() if _waiting else _Launcher()
    try:
        with suppress(BrokenPipeError):
            socket.send_fds(launcher.lifeline, [bytes(folder.path.absolute())], [journal.write.descriptor, lock])
        while launcher.process.poll() is None and not _is_closed(launcher.all_gone, _POLL_SECONDS):
            for event in journal.news():
                on_event(event)
            heed_stop(folder)
    finally:
        failure = launcher.end(_SHUTDOWN_SECONDS)
        for event in journal.news():
            on_event(event)
    return failure


def python_environment() -> dict[str, str]:
    """For a process that must find what this one finds, and compute on one thread."""
    # With a fixed hash seed, a plug-in that loops over a set repeats too.
    fixed = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(_import_path())}
    return {"TF_CPP_MIN_LOG_LEVEL": "2"} | dict(os.environ) | dict.fromkeys(_THREAD_SETTINGS, "1") | fixed


def _import_path() -> list[str]:
    """The runner's own path, but with the user's folder last, where its files shadow no library."""
    first, *rest = (os.path.abspath(entry) for entry in sys.path)
    return [first, *rest] if sys.flags.safe_path else [*rest, first]


def _is_closed(pipe: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(1000 * seconds))
