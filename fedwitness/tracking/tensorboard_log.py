"""Writes a run's event file for TensorBoard. Needs the extra `tensorboard`."""

import time

from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.summary import hparams

from ..runs.folder import RunFolder
from .job import Job, Value

_LARGEST_EXACT = 2**53


class TensorBoardLog:
    """Replaces the run's earlier file, so that no step is in it twice and none is half written."""

    def __init__(self, job: Job) -> None:
        (folder := RunFolder(job.folder).tensorboard).mkdir(exist_ok=True)
        for earlier in folder.glob("events.out.tfevents.*.fedwitness"):
            earlier.unlink()
        # `SummaryWriter` would put the host's name in the file's, and would hide a failed write in a thread.
        self._file = RecordWriter(str(folder / f"events.out.tfevents.{time.time_ns()}.fedwitness"))
        self._write(file_version="brain.Event:2")
        exact = {
            key: str(value) if isinstance(value, int) and abs(value) > _LARGEST_EXACT else value
            for key, value in job.parameters.items()
        }
        # With no list of columns, TensorBoard shows those of all the runs.
        _, session_start, self._session_end = hparams(exact, {})
        self._write(summary=session_start)

    def has(self, value: Value) -> bool:
        return False

    def add(self, values: list[Value]) -> None:
        for column, round_id, number in values:
            self._write(step=round_id, summary=Summary(value=[Summary.Value(tag=column, simple_value=number)]))
        self._file.flush()

    def close(self, status: str) -> None:
        if status == "completed":
            self._write(summary=self._session_end)
        self._file.close()

    def _write(self, **fields: object) -> None:
        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())
