"""Logs a run to MLflow. Needs the extra `mlflow`, and the environment that the tracking process is given."""

import hashlib
import os
import re
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException

from ..runs.locks import exclusive_lock
from .job import Job, Value

_ID_TAG = "fedwitness.id"
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000
_STATUSES = {"completed": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}


class MlflowLog:
    """Goes on with the MLflow run that has the tag `run_id`, or starts one."""

    def __init__(self, job: Job, run_id: str) -> None:
        if not job.uri:
            os.chdir(job.database.parent)  # A URI cannot hold every path.
        uri = job.uri or f"sqlite:///{job.database.name}"
        with _alone_in(uri):
            self._client = client = MlflowClient(uri)
            run = self._find_or_start(job, run_id)
        self._id = run.info.run_id
        # MLflow refuses to change a parameter, and a resumed run may have other `workers` or timeouts.
        parameters = {_key(name): str(value)[:_LONGEST_VALUE] for name, value in job.parameters.items()}
        client.log_batch(
            self._id, params=[Param(*pair) for pair in parameters.items() if pair[0] not in run.data.params]
        )
        self._held = {(key, one.step) for key in run.data.metrics for one in client.get_metric_history(self._id, key)}
        client.update_run(self._id, status="RUNNING")

    def has(self, value: Value) -> bool:
        return (_key(value.column), value.round_id) in self._held

    def add(self, values: list[Value]) -> None:
        now = time.time_ns() // 10**6
        self._client.log_batch(self._id, [Metric(_key(one.column), one.number, now, one.round_id) for one in values])

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])

    def _find_or_start(self, job: Job, run_id: str) -> Run:
        client = self._client
        if not (experiment := client.get_experiment_by_name(job.experiment)):
            with suppress(MlflowException):
                client.create_experiment(job.experiment)
            # Another run of a sweep may have been quicker. If not, the second try raises the cause.
            experiment = client.get_experiment_by_name(job.experiment)
        experiment_id = experiment.experiment_id if experiment else client.create_experiment(job.experiment)
        found = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{run_id}'", max_results=1)
        return found[0] if found else client.create_run(experiment_id, tags={_ID_TAG: run_id}, run_name=job.name)


def _alone_in(uri: str) -> AbstractContextManager[object]:
    """Lock a SQLite database, since two processes that create its tables at once would damage it."""
    if not uri.startswith("sqlite:///"):
        return nullcontext()
    lock = Path(uri.removeprefix("sqlite:///").partition("?")[0] + ".lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.touch()
    return exclusive_lock(lock)


def _key(name: str) -> str:
    """Return the name in the characters that MLflow allows. One that must change gets a digest, to stay distinct."""
    allowed = re.sub(r"[^\w.\- ]|^\.", "_", name)
    if allowed == name and 0 < len(name) <= _LONGEST_KEY:
        return name
    return f"{allowed[: _LONGEST_KEY - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"
