"""Starts and stops a node's process. It holds a lock on its pid file, so a stale process id is never trusted."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_STOP_SECONDS = 5.0
# Fabric lets these override any setting, and a shell may hold them from another network.
_FOREIGN_SETTINGS = ("CORE_", "ORDERER_", "FABRIC_", "FEDWITNESS_EVM_")

_started: list[subprocess.Popen[bytes]] = []


@dataclass(frozen=True)
class NodeProcess:
    """A peer, an orderer or a chaincode service that runs as a native process in `folder`."""

    name: str
    address: str
    folder: Path
    command: Sequence[str]

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def settings(self) -> dict[str, str]:
        return {"FABRIC_CFG_PATH": str(self.folder), "FABRIC_LOGGING_SPEC": "warning"}

    @property
    def pid(self) -> int | None:
        """The node's process id, or None if it is not running."""
        with suppress(FileNotFoundError), (self.folder / "pid").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(file.read() or 0) or None
        return None

    def start(self, group: int | None = None) -> None:
        """Start the node unless it is running: in the process group `group`, or else detached from this command."""
        if self.pid:
            return
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_FOREIGN_SETTINGS)}
        environment |= self.settings
        with (self.folder / "pid").open("w+") as lock, self.log.open("ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(
                self.command,
                stdin=lock,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=environment,
                process_group=group,
                start_new_session=group is None,
            )
            lock.write(str(process.pid))
        _started.append(process)

    def send(self, number: signal.Signals) -> None:
        if pid := self.pid:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def last_error(self) -> str:
        """Return the last fatal line of the node's log, or else its last line."""
        lines = self.log.read_text("utf-8", errors="replace").splitlines()[-200:]
        fatal = [line for line in lines if line.startswith(("panic:", "Error:")) or "FATA" in line]
        return (fatal or lines or ["it wrote nothing"])[-1][-400:]


def stop_all(nodes: Sequence[NodeProcess], *, graceful: bool = True) -> None:
    """Stop the nodes with SIGTERM and then SIGKILL or, if not `graceful`, with SIGKILL at once."""
    for number in (signal.SIGTERM, signal.SIGKILL) if graceful else (signal.SIGKILL,):
        for node in nodes:
            node.send(number)
        deadline = time.monotonic() + _STOP_SECONDS
        while any(node.pid for node in nodes) and time.monotonic() < deadline:
            time.sleep(0.01)
    _started[:] = [process for process in _started if process.poll() is None]


@contextmanager
def temporary_process_group() -> Iterator[int]:
    """Yield the id of a process group that is killed when the block ends, or when this process ends in any way."""
    with subprocess.Popen(["sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0) as watcher:
        yield watcher.pid
