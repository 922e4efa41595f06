"""Runs fedwitness commands as separate processes, none of which outlives the demo."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from fedwitness.network.fabric.processes import temporary_process_group

from ..errors import RunFailed

Value = TypeVar("Value")

# For one step, which takes seconds. It only keeps a demo that is stuck from waiting for good.
_PATIENCE_SECONDS = 300
_LOOK_SECONDS = 0.05


class DemoFailed(RunFailed):
    """What the demo was about to say did not happen."""

    def __init__(self, problem: str, logs: Path) -> None:
        super().__init__(f"the demo did not go as scripted: {problem}\nThe logs are in {logs}")


class Commands:
    """The demo's processes, by name. Each writes its log to logs/NAME.log."""

    def __init__(self, folder: Path, group: int) -> None:
        self._folder, self._group = folder, group
        self._logs = folder / "logs"
        self._logs.mkdir()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *arguments: str) -> int:
        """Start `fedwitness ARGUMENTS` in the demo's folder, and return its process id."""
        with (self._logs / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedwitness", *arguments],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._group,
            )
        return self._processes[name].pid

    def run(self, name: str, *arguments: str, code: int = 0) -> None:
        """Run a command to its end. It must exit with `code`."""
        self.start(name, *arguments)
        self.await_exit(name, code)

    def await_exit(self, name: str, code: int, needs: Collection[str] = ()) -> None:
        process = self._processes[name]
        self.wait_for(f"the end of {name}", lambda: process.poll() is not None, needs)
        self.require(process.returncode == code, f"{self._ending(name)}. It should have exited with {code}.")

    def wait_for(self, what: str, look: Callable[[], Value | None], needs: Collection[str]) -> Value:
        """Return the first true result of `look`. It fails at once if one of the processes in `needs` has ended."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            ended = [name for name in needs if self._processes[name].poll() is not None]
            if found := look():  # After the poll, since a process may end as soon as it has done its part.
                return found
            if ended:
                raise DemoFailed(f"it was waiting for {what}, but {self._ending(ended[0])}", self._logs)
            self.require(time.monotonic() < deadline, f"it waited {_PATIENCE_SECONDS} s for {what}.")
            time.sleep(_LOOK_SECONDS)

    def require(self, has_happened: object, problem: str) -> None:
        if not has_happened:
            raise DemoFailed(problem, self._logs)

    def log(self, name: str) -> str:
        return (self._logs / f"{name}.log").read_text("utf-8", errors="replace")

    def stop(self, name: str) -> None:
        """Stop a role as its operator would."""
        self._processes[name].terminate()
        self.await_exit(name, 0)

    def kill_all(self) -> None:
        os.killpg(self._group, signal.SIGKILL)
        for process in self._processes.values():
            process.wait()

    def _ending(self, name: str) -> str:
        last = (self.log(name).strip().splitlines() or ["nothing"])[-1]
        return f"{name} exited with {self._processes[name].returncode}, and last wrote: {last[-400:]}"


@contextmanager
def commands_in(folder: Path) -> Iterator[Commands]:
    """Yield a `Commands`. Its processes are killed when the block ends, or when this process does in any way."""
    with temporary_process_group() as group:
        commands = Commands(folder, group)
        try:
            yield commands
        finally:
            commands.kill_all()
