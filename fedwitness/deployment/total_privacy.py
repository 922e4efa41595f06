"""Adds up the privacy that a consortium's tasks have spent, since each task trains on the same people again."""

import json
from typing import Any

from ..runs.folder import RunFolder, write_json
from .private_files import reading
from .task_folder import TaskFolder


def add_earlier_tasks(summary: dict[str, Any], folder: TaskFolder, home: RunFolder) -> None:
    """Write `privacy.all_tasks` into a later task's summary: the sums of ε and of δ, or nulls if a task has no ε."""
    if folder.number == 1 or not summary["privacy"]:
        return
    spent = [summary["privacy"]]
    for number in range(1, folder.number):
        with reading(folder.archived(home.summary, number)) as file:
            spent.append(json.loads(file.read_bytes())["privacy"])
    is_known = all(one and one["epsilon"] is not None for one in spent)
    total = {key: sum(one[key] for one in spent) if is_known else None for key in ("epsilon", "delta")}
    write_json(home.summary, summary | {"privacy": summary["privacy"] | {"all_tasks": total}})
