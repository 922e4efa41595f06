"""A run that closes a round of an earlier run again, and trains on from there.

Its folder starts as a copy of what it needs of the earlier one, so that one stays as it is.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.nodes.state import kept_through
from fedwitness.ledger_gateway.embedded.storage import copy_ledger

from ..errors import BadSetting
from ..experiment.experiment import Experiment
from ..experiment.terms import changed_terms
from ..runs.folder import RunFolder
from ..runs.repair import Repair
from ..runs.results import read_summary
from ..runs.stored_ledger import tasks_in_scope
from ..runs.timeline import Timeline


@dataclass(frozen=True)
class Inheritance:
    """What the roles of a repair know of the history."""

    repair: Repair
    earlier: Timeline

    @property
    def task_ids(self) -> list[str]:
        return list(self.earlier.tasks)

    @property
    def rounds(self) -> list[Round]:
        return self.earlier.rounds[: self.repair.parent.round_id]

    def task(self, task_id: str) -> records.Task:
        first = next(iter(self.earlier.tasks.values()))
        members = [member for member in first.members if member.node_id not in self.repair.barred]
        return first.model_copy(update={"task_id": task_id, "members": members, "parent": self.repair.parent})

    def records_of_last_round(self) -> list[dict[str, Any]]:
        last = self.rounds[-1]
        signed = {last.global_record.record.node_id: last.global_record} | last.models
        return [signed[node_id].record.model_dump() for node_id in records.in_node_order(signed)]


def inherit(repair: Repair, experiment: Experiment, data_sha256: str) -> Inheritance:
    earlier = Timeline.read(repair.folder)
    require_same_experiment(earlier, experiment, data_sha256)
    return Inheritance(repair, earlier)


def require_same_experiment(earlier: Timeline, experiment: Experiment, data_sha256: str) -> None:
    """Raise `BadSetting` unless the scenario still gives the earlier run's data and task."""
    task, summary = earlier.task, read_summary(earlier.folder)
    if summary and summary.data_sha256 not in (None, data_sha256):
        raise BadSetting("data", f"these are not the samples that {earlier.folder.path} was trained on")
    today = experiment.task(task.task_id, task.public_key, [])
    if changed := changed_terms(task, today, experiment.scenario.server.weighting, experiment.learner.fits(task.model)):
        raise BadSetting("", f"it does not give the task that the ledger declares: {changed[0]} differs")


def fill_folder(repair: Repair, folder: RunFolder) -> None:
    source = repair.folder
    shutil.copytree(source.keys, folder.keys)
    for path in kept_through(source.memory, repair.parent.round_id):
        _link(path, folder.memory / path.relative_to(source.memory))
    for path in source.nodes.glob("*/models/*.safetensors"):
        _link(path, folder.nodes / path.relative_to(source.nodes))
    for path in source.openings.glob("*.json"):
        _link(path, folder.openings / path.name)
    if tasks_in_scope(source) is None:  # A channel is exported anew.
        copy_ledger(source.ledger, folder.ledger)


def _link(source: Path, target: Path) -> None:
    """Link a file, or copy it from another disk. These files never change."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # From a start that was cut short.
    (os.link if source.stat().st_dev == target.parent.stat().st_dev else shutil.copyfile)(source, target)
