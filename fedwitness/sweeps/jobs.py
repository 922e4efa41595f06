"""One run of a sweep, in a process of its own: python -m fedwitness.sweeps.jobs SCENARIO OUT"""

import itertools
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

from ..errors import FedwitnessError, InputError
from ..plugins.digests import content_digest
from ..plugins.object_store import save_objects
from ..runs.folder import RunFolder
from ..runs.locks import is_live
from ..scenarios.loading import load_plan
from ..settings.yaml_text import write_yaml
from ..simulation.launcher_process import python_environment
from ..simulation.runner import resume_run, run_scenario


@dataclass(frozen=True)
class Job:
    """One run of a sweep. `scenario` is as its file would hold it.

    `code` has the digest of each of the user's Python files that it needs. `inputs` are what its parameters name.
    """

    name: str
    scenario: dict[str, Any]
    code: dict[str, str | None]
    inputs: list[str]

    def edited_code(self) -> list[str]:
        return [file for file, digest in self.code.items() if content_digest(Path(file)) != digest]


def run_job(scenario: dict[str, Any], out: Path, lifeline: int, keep_open: tuple[int, ...] = ()) -> str | None:
    """Make one run in a new process, and return its error or None. Closing the pipe `lifeline` interrupts it."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "job.yaml")
        file.write_text(write_yaml(scenario), encoding="utf-8")
        save_objects(scenario, file.parent)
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


def set_aside(run: Path) -> None:
    """Move what an earlier attempt left into `unfinished/`."""
    if run.exists():
        (aside := run.with_name("unfinished")).mkdir(exist_ok=True)
        places = (aside / f"{run.name}.{n}" for n in itertools.count(1))
        run.rename(next(place for place in places if not place.exists()))


def _run_or_resume(file: str, out: Path) -> None:
    scenario = (plan := load_plan(file)).runs[0][1]
    if scenario.anchor and scenario.anchor.rpc:  # The run's own scenario.yaml leaves it out.
        os.environ["FEDWITNESS_EVM_RPC"] = scenario.anchor.rpc
    if out.exists():
        try:
            resume_run(out, watch=lambda event: None)
            return
        except InputError:
            if is_live(RunFolder(out)):
                raise
            set_aside(out)
    run_scenario(scenario, plan.origin, out, watch=lambda event: None)


def _interrupt_when_orphaned() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_interrupt_when_orphaned, daemon=True).start()
    _error_pipe, sys.stdout = sys.stdout, sys.stderr
    try:
        _run_or_resume(sys.argv[1], Path(sys.argv[2]))
    except (FedwitnessError, OSError, KeyboardInterrupt) as _error:
        with suppress(BrokenPipeError):  # The sweep itself may have been killed.
            os.write(_error_pipe.fileno(), (str(_error).partition("\nWhat the run")[0] or "interrupted").encode())
        sys.exit(1)
