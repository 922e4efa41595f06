"""One run of a sweep, in a process of its own that a fork server starts."""

import gc
import itertools
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ..errors import FedwitnessError, InputError
from ..plugins.digests import content_digest
from ..plugins.object_store import save_objects
from ..runs.folder import RunFolder
from ..runs.locks import is_live
from ..scenarios.loading import load_plan
from ..settings.yaml_text import write_yaml
from ..simulation.fork_server import ForkServer
from ..simulation.launcher_process import launchers_from, python_environment, take_launcher
from ..simulation.runner import resume_run, run_scenario

# In a job's scratch folder: its scenario, and its error, which is empty if it has none.
_SCENARIO, _OUTCOME = "job.yaml", "outcome.txt"


@dataclass(frozen=True)
class Job:
    """One run of a sweep. `scenario` is as its file would hold it.

    `code` has the digest of each of the user's Python files that it needs. `inputs` are what its parameters name.
    Jobs with the same `data_key` can share their data. `imports` are the slow ones that it will make.
    """

    name: str
    scenario: dict[str, Any]
    code: dict[str, str | None]
    inputs: list[str]
    data_key: str | None = None
    imports: tuple[str, ...] = ()

    def edited_code(self) -> list[str]:
        return [file for file, digest in self.code.items() if content_digest(Path(file)) != digest]


def job_server(imports: Iterable[str] = ()) -> AbstractContextManager[ForkServer]:
    """Start a fork server that has the imports of any job and its launcher, and these further ones."""
    return take_launcher().serving([__name__, *sorted(imports)])


class JobProcess:
    """The process of one run, which is readable once it has ended. Closing the pipe `lifeline` interrupts it.

    It keeps `lock` open. `shared_data` is the file through which it shares its data with other jobs.
    """

    def __init__(
        self,
        server: ForkServer,
        scenario: dict[str, Any],
        out: Path,
        lifeline: int,
        lock: int | None = None,
        shared_data: int | None = None,
    ) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        scratch = Path(self._scratch.name)
        (scratch / _SCENARIO).write_text(write_yaml(scenario), encoding="utf-8")
        save_objects(scenario, scratch)
        descriptors = [server.requests.fileno(), *(one for one in (shared_data, lock) if one is not None)]
        arguments = [str(scratch), str(out), "alone" if shared_data is None else "shared"]
        self._process = server.start(__name__, (lifeline, 2, 2), descriptors, python_environment(), arguments)

    def fileno(self) -> int:
        return self._process.fileno()

    def wait(self) -> str | None:
        """Wait for the run to end, and return its error or None."""
        code = self._process.wait()
        with self._scratch as scratch, suppress(FileNotFoundError):
            return Path(scratch, _OUTCOME).read_bytes().decode().removeprefix(f"{scratch}/{_SCENARIO}: ") or None
        return f"its process ended with code {code}"


def set_aside(run: Path) -> None:
    """Move what an earlier attempt left into `unfinished/`."""
    if run.exists():
        (aside := run.with_name("unfinished")).mkdir(exist_ok=True)
        places = (aside / f"{run.name}.{n}" for n in itertools.count(1))
        run.rename(next(place for place in places if not place.exists()))


def _run_or_resume(file: Path, out: Path) -> None:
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


def main() -> NoReturn:
    """Make the run that `JobProcess` asks for."""
    requests, *descriptors, scratch, out, data = sys.argv[1:]
    server, error = ForkServer(socket.socket(fileno=int(requests))), ""
    try:
        try:
            gc.enable()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Thread(target=_interrupt_when_orphaned, daemon=True).start()
            with launchers_from(server, int(descriptors[0]) if data == "shared" else None):
                _run_or_resume(Path(scratch, _SCENARIO), Path(out))
        except (FedwitnessError, OSError, KeyboardInterrupt) as failure:
            error = str(failure).partition("\nWhat the run")[0].strip() or "interrupted"
        Path(scratch, _OUTCOME).write_bytes(error.encode(errors="backslashreplace"))
        os._exit(0)  # Python would take longer to unload torch than a short run takes.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
