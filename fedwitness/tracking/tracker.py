"""Starts and ends a run's tracking process. Being apart, it can neither slow, hang nor fail the training."""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Self

from ..extras import needing
from ..runs.folder import RunFolder, write_json
from ..scenarios.resolving import as_written
from ..scenarios.schema import Scenario
from .job import Job, State

DATABASE = "mlflow.db"
_TOOLS = {"tensorboard": "TensorBoard", "mlflow": "MLflow"}
_MODULES = {"tensorboard": ("tensorboardX",), "mlflow": ("mlflow", "sqlalchemy", "alembic")}
# MLflow's own retries would take minutes, and could log a batch twice.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
_FIXED = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ASYNC_LOGGING": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_INTERRUPTED_SECONDS = 2.0
_INCOMPLETE = "The log in {} is incomplete. To complete it from metrics.csv, resume the run or restart the server."

_log = logging.getLogger("fedwitness.tracking")


def check_tracking(scenario: Scenario) -> None:
    """Raise `InputError` if the scenario's tracking tool is not installed."""
    if scenario.tracking:
        with needing(scenario.tracking.name):
            for module in _MODULES[scenario.tracking.name]:
                if not find_spec(module):
                    raise ModuleNotFoundError(name=module)


class Tracker:
    """Logs the run in `folder` while it is entered, if the scenario has `tracking`.

    By default, the run has its folder's name, and MLflow's local database is beside that folder.
    """

    def __init__(
        self, folder: RunFolder, scenario: Scenario, name: str | None = None, database_in: Path | None = None
    ) -> None:
        path = folder.path.resolve()
        self._job = scenario.tracking and Job(
            settings=scenario.tracking,
            folder=path,
            name=name or path.name,
            database=(database_in or path.parent).resolve() / DATABASE,
            parameters=dict(_flattened(as_written(scenario) | {"tracking": None})),
        )
        self._process: subprocess.Popen[str] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left to log."""
        return not self._job or State.read(self._job).complete_in == self._job.destination

    def __enter__(self) -> Self:
        if job := self._job:
            search = filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.process"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # The tool's own log may repeat a password.
                env=_DEFAULTS | os.environ | _FIXED | {"PYTHONPATH": os.pathsep.join(search)},
                start_new_session=True,  # So that it outlasts Ctrl-C, and logs the last rounds.
                encoding="utf-8",
                errors="replace",
            )
            self._reader = threading.Thread(target=_log_problems, args=(self._process.stdout, job), daemon=True)
            self._reader.start()
            _send(self._process, json.dumps(job.model_dump(), default=str))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.finish("failed" if kind and issubclass(kind, Exception) else "interrupted")

    def finish(self, status: str) -> list[str]:
        """Log what is left, and that the run `completed`, `failed` or was `interrupted`. Returns any warning."""
        process, self._process = self._process, None
        if not (process and process.stdin and self._job):
            return []
        _send(process, status)
        with suppress(OSError):
            process.stdin.close()
        self._reader.join(_INTERRUPTED_SECONDS if status == "interrupted" else None)
        if self._reader.is_alive():
            threading.Thread(target=process.wait, daemon=True).start()
        elif process.wait():
            return [_INCOMPLETE.format(_TOOLS[self._job.settings.name])]
        return []

    def catch_up(self) -> list[str]:
        """Log what is missing of a run that has completed. Returns any warning."""
        with self:
            warnings = self.finish("completed")
        if self._job and not warnings:
            _withdraw_warning(RunFolder(self._job.folder), self._job.settings.name)
        return warnings


def catch_up_all(runs: Iterable[tuple[RunFolder, Scenario]]) -> None:
    """Log the completed runs of a sweep that are not logged yet, up to the first that fails."""
    for tracker in (Tracker(folder, scenario) for folder, scenario in runs):
        if not tracker.is_complete and (tracker.catch_up()):
            _log.warning("Some runs are not logged in full. Resume the sweep to log the rest.")
            return


def _withdraw_warning(folder: RunFolder, tool: str) -> None:
    outdated = _INCOMPLETE.format(_TOOLS[tool])
    if folder.summary.exists() and outdated in (summary := json.loads(folder.summary.read_bytes())).get("warnings", ()):
        summary["warnings"].remove(outdated)
        write_json(folder.summary, summary)


def _send(process: subprocess.Popen[str], line: str) -> None:
    with suppress(BrokenPipeError):  # Its exit code tells.
        print(line, file=process.stdin, flush=True)


def _log_problems(lines: IO[str], job: Job) -> None:
    with lines:
        for line in lines:
            _log.warning("Cannot log %s to %s: %s", job.name, _TOOLS[job.settings.name], line.strip())


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting that has a value under its dotted key. A plug-in's name is under the key of its entry."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            is_entry = name == "name" and not key.startswith("extra")
            yield from _flattened(item, key if is_entry else f"{key}.{name}".removeprefix("."))
    elif isinstance(value, bool | int | float | str):
        yield key, value
    elif value is not None:
        yield key, json.dumps(value, default=str, ensure_ascii=False)
