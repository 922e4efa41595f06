"""Starts the launcher in a process group of its own, and makes sure that the group ends."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from ..run_folder import RunFolder
from ..steering import heed_stop
from .events import Event, Journal, events_in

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


def run_processes(folder: RunFolder, lock: int, journal: Journal, on_event: Callable[[Event], None]) -> Event | None:
    """Returns, or raises, only when every process has ended and all its events are delivered. Gives the first failure.

    They all hold `lock`, so no other run starts in the folder while one of them lingers.
    """
    # Every process inherits `held`, so `all_gone` reads as closed when the last of them ends.
    (all_gone, held), (failures, failing) = os.pipe(), os.pipe()
    with open(all_gone, "rb"), open(failures, "rb") as last_words:
        with open(held, "wb"), open(failing, "wb"):
            for end in failures, failing:
                os.set_blocking(end, False)
            launcher = _start_launcher(folder, (journal.write.descriptor, failing), (held, lock))
        assert launcher.stdin
        try:
            while launcher.poll() is None and not _is_closed(all_gone, _POLL_SECONDS):
                for event in journal.news():
                    on_event(event)
                heed_stop(folder)
        finally:
            launcher.stdin.close()
            _is_closed(all_gone, _SHUTDOWN_SECONDS)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(launcher.pid, signal.SIGKILL)
            _is_closed(all_gone, _SHUTDOWN_SECONDS)
            launcher.wait()
            for event in journal.news():
                on_event(event)
        return next(events_in(last_words.readlines()), None)


def python_environment() -> dict[str, str]:
    """For a process that must find what this one finds, and compute on one thread."""
    # With a fixed hash seed, a plug-in that loops over a set repeats too.
    fixed = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(_import_path())}
    return {"TF_CPP_MIN_LOG_LEVEL": "2"} | dict(os.environ) | dict.fromkeys(_THREAD_SETTINGS, "1") | fixed


def _start_launcher(folder: RunFolder, reports: tuple[int, int], held: tuple[int, int]) -> subprocess.Popen[bytes]:
    environment = {key: value for key, value in python_environment().items() if not key.startswith("FEDWITNESS_EVM_")}
    return subprocess.Popen(
        [
            sys.executable,
            "-P",
            "-u",
            "-m",
            "fedwitness.running.launcher",
            folder.path.absolute(),
            *map(str, reports),
        ],
        stdin=subprocess.PIPE,
        stdout=2,  # What a plug-in prints must not land in the JSON on standard output.
        pass_fds=(*reports, *held),
        env=environment,
        start_new_session=True,  # Ctrl-C reaches the runner alone, which then ends the others in order.
    )


def _import_path() -> list[str]:
    """The runner's own path, but with the user's folder last, where its files shadow no library."""
    first, *rest = (os.path.abspath(entry) for entry in sys.path)
    return [first, *rest] if sys.flags.safe_path else [*rest, first]


def _is_closed(pipe: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(1000 * seconds))
