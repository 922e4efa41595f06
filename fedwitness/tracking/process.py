"""The tracking process: it follows a run's metrics.csv, and logs each cell that the tool does not have yet.

Its first line of input is the `Job`, and its second is the status with which the run ended. It prints each new problem
as a line, and exits with 0 if the log is complete.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress

from ..runs.folder import RunFolder
from ..runs.locks import exclusive_lock
from ..runs.results import read_metrics
from .job import Job, Log, State, Value

_LOOK_SECONDS, _RETRY_SECONDS = 1.0, 10.0
#: After the run has ended, the process is killed once it has got nothing done for this long.
_GIVE_UP_SECONDS = 60
_BATCH = 1000


class _Ending(threading.Event):
    """Is set when the run has ended. If its process died, it has not said how."""

    status = "interrupted"

    def watch(self) -> None:
        self.status = sys.stdin.readline().strip() or self.status
        self.set()
        self.postpone_giving_up()

    def postpone_giving_up(self) -> None:
        if self.is_set():
            signal.alarm(_GIVE_UP_SECONDS)


class _Copier:
    """Brings the log up to date. After a failure it opens the log anew, since part of a batch may have arrived."""

    def __init__(self, job: Job, run_id: str, ending: _Ending) -> None:
        self._job = job
        self._folder = RunFolder(job.folder)
        self._run_id = run_id
        self._ending = ending
        self._log: Log | None = None
        self._added: set[tuple[str, int]] = set()
        self._seen: tuple[int, int] | None = None
        self._problem: str | None = None
        #: The seconds until the next look at the table is due.
        self.pause = _LOOK_SECONDS

    def copy(self, is_last: bool) -> bool:
        """Return whether it worked."""
        try:
            log = self._log = self._log or self._open()
            self._add_new_cells(log, is_last)
            if is_last:
                log.close(self._ending.status)
        except Exception as error:
            self._log = self._seen = None
            self._added.clear()
            if (problem := _describe(error, self._job)) != self._problem:
                with suppress(OSError):  # The run may be gone.
                    print(problem, flush=True)
            self._problem = problem
            return False
        self._problem = None
        return True

    def _open(self) -> Log:
        if self._job.settings.name == "tensorboard":
            from .tensorboard_log import TensorBoardLog

            return TensorBoardLog(self._job)
        from .mlflow_log import MlflowLog

        return MlflowLog(self._job, self._run_id)

    def _add_new_cells(self, log: Log, is_last: bool) -> None:
        file = self._folder.metrics.stat()
        if (seen := (file.st_size, file.st_mtime_ns)) == self._seen and not is_last:
            return
        started = time.process_time()
        cells = (
            Value(column, round_id, number)
            for round_id, row in read_metrics(self._folder).items()
            for column, number in row.items()
            if number is not None and column != "round" and (column, round_id) not in self._added
        )
        new = [cell for cell in cells if not log.has(cell)]
        # Reading a long table takes time, and must not take more than a twentieth of it.
        self.pause = max(_LOOK_SECONDS, 20 * (time.process_time() - started))
        for start in range(0, len(new), _BATCH):
            self._ending.postpone_giving_up()
            log.add(new[start : start + _BATCH])
        self._added.update((cell.column, cell.round_id) for cell in new)
        self._seen = seen


def _describe(error: BaseException, job: Job) -> str:
    """Return the cause in one line, without any credential."""
    while cause := error.__cause__ or error.__context__:
        if isinstance(error, OSError) and error.strerror:
            break
        error = cause
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if set(job.uri or "") & set("@?"):  # The message may repeat any part of it.
        return str(getattr(error, "error_code", type(error).__name__))
    message = str(error) or type(error).__name__
    for secret in filter(None, map(os.environ.get, ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"))):
        message = message.replace(secret, "***")
    return " ".join("".join(c if c.isprintable() else " " for c in message[:300]).split())


def main() -> int:
    job, ending = Job.model_validate_json(sys.stdin.readline()), _Ending()
    threading.Thread(target=ending.watch, daemon=True).start()
    while not RunFolder(job.folder).metrics.exists():  # A run that is refused at its start leaves nothing.
        if ending.wait(_LOOK_SECONDS) and not RunFolder(job.folder).metrics.exists():
            return 0
    job.state_folder.parent.mkdir(mode=0o700, exist_ok=True)
    job.state_folder.mkdir(exist_ok=True)
    with exclusive_lock(job.state_folder):  # The process of a run that was killed may still be at work.
        state = State(id=State.read(job).id)
        state.write(job)
        copier = _Copier(job, state.id, ending)
        while not ending.is_set():
            ending.wait(copier.pause if copier.copy(is_last=False) else _RETRY_SECONDS)
        if not copier.copy(is_last=True):
            return 1
        if ending.status == "completed":
            State(id=state.id, complete_in=job.destination).write(job)
    return 0


if __name__ == "__main__":
    os._exit(main())  # Without waiting for any thread of the tool's.
