"""Keeps a silo from scoring a model on rows that it once trained that model on.

Which rows are held out changes when a table grows. So the silo stores a hash of each row that it has trained on.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.notes import counted
from fedwitness.fl_nodes.data.samples import Samples

from ..runs.folder import write_json
from .private_files import reading

# A row reaches the task's scaling by way of the silo's own, which changes with its table, and so do the last bits.
_STEPS = 997
_BLOCK_VALUES = 2**20

Hashes = NDArray[np.uint64]


class _TrainedRows(records.Strict):
    format: Literal[1] = 1
    task_id: str
    hashes: str


def unseen_rows(
    samples: tuple[Samples, Samples], task: records.Task, folder: Path, log: Callable[[str], None]
) -> Samples:
    """Return the held-out samples that the task's model has not been trained on, and remember the training samples."""
    (train, held_out), file = samples, folder / "trained-rows.json"
    now, before = _hashes(train), np.zeros(0, np.uint64)
    if file.exists():
        with reading(file):
            stored = _TrainedRows.model_validate_json(file.read_bytes())
            if task.parent or task.start_from or stored.task_id == task.task_id:
                before = np.frombuffer(bytes.fromhex(stored.hashes), "<u8")
    moved = before[_is_beyond(before, now)]
    hashes = np.concatenate([now, moved]).astype("<u8").tobytes().hex()
    write_json(file, _TrainedRows(task_id=task.task_id, hashes=hashes).model_dump(), durable=True)
    if (is_unseen := _is_beyond(_hashes(held_out), moved)).all():
        return held_out
    seen = counted(int((~is_unseen).sum()), "row")
    log(f"its data has changed, and it now holds out {seen} that the model was trained on. It scores without those")
    return held_out[is_unseen]


def _is_beyond(hashes: Hashes, others: Hashes) -> NDArray[np.bool_]:
    """Say of each hash whether it is left once `others` are taken away. Equal rows count one by one."""
    order, others = np.argsort(hashes, kind="stable"), np.sort(others)
    ordered, is_left = hashes[order], np.empty(len(hashes), bool)
    earlier_twins = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    is_left[order] = earlier_twins >= others.searchsorted(ordered, "right") - others.searchsorted(ordered)
    return is_left


def _hashes(samples: Samples) -> Hashes:
    """Hash each sample's inputs. A label may have been corrected since."""
    width, hashes = math.prod(samples.x.shape[1:]), np.empty(len(samples), np.uint64)
    factors = np.random.RandomState(0).randint(0, 2**64, width, np.uint64) | np.uint64(1)
    for start in range(0, len(samples), size := max(1, _BLOCK_VALUES // width)):
        steps = np.rint(samples.x[start : start + size].reshape(-1, width).astype(np.float64) * _STEPS)
        hashes[start : start + size] = steps.astype(np.int64).view(np.uint64) @ factors
    return hashes
