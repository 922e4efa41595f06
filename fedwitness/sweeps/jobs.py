"""One run of a sweep, in a process of its own: python -m fedwitness.sweeps.jobs SCENARIO OUT"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import FedwitnessError
from ..running.processes import python_environment
from ..running.runner import resume_run, run_scenario
from ..scenarios.loading import load_plan
from ..settings.yaml_text import write_yaml


@dataclass(frozen=True)
class Job:
    """`scenario` is as its file would hold it. `files` are the user's own that it names."""

    name: str
    scenario: dict[str, Any]
    files: list[str]


def run_job(scenario: dict[str, Any], out: Path, lifeline: int, keep_open: tuple[int, ...] = ()) -> str | None:
    """Gives why it failed, if it did. It is interrupted when the pipe `lifeline` closes."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "scenario.yaml")
        file.write_text(write_yaml(scenario), encoding="utf-8")
        command = [sys.executable, "-P", "-m", __name__, str(file), str(out)]
        done = subprocess.run(
            command,
            stdin=lifeline,
            stdout=subprocess.PIPE,
            text=True,
            env=python_environment(),
            pass_fds=keep_open,
            start_new_session=True,
        )
    said = done.stdout.strip().removeprefix(f"{file}: ")
    return (said or f"its process ended with code {done.returncode}") if done.returncode else None


def _interrupt_when_orphaned() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_interrupt_when_orphaned, daemon=True).start()
    _verdict, sys.stdout = sys.stdout, sys.stderr
    try:
        if Path(sys.argv[2]).exists():
            resume_run(sys.argv[2], watch=lambda event: None)
        else:
            _plan = load_plan(sys.argv[1])
            run_scenario(_plan.runs[0][1], _plan.origin, sys.argv[2], watch=lambda event: None)
    except (FedwitnessError, OSError, KeyboardInterrupt) as _error:
        with suppress(BrokenPipeError):  # The sweep itself may have been killed.
            os.write(_verdict.fileno(), (str(_error).partition("\nWhat the run")[0] or "interrupted").encode())
        sys.exit(1)
