"""Chooses where an audit reads its blocks, and which of their tasks it judges."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedwitness.chaincode.records import Task
from fedwitness.chaincode.task_ids import series_of
from fedwitness.ledger_gateway.checkpoint import Checkpoint
from fedwitness.ledger_gateway.ledger import BrokenChain, VerifiedBlock

from ..errors import InputError, suggestion
from ..runs.folder import PathLike, RunFolder
from ..runs.stored_ledger import (
    Scope,
    channel_blocks,
    channel_trust_roots,
    holds_ledger,
    tasks_in_scope,
    verified_blocks,
)


@dataclass(frozen=True)
class BlockSource:
    """The blocks to audit. `scope` is None for all tasks."""

    read: Callable[[], Iterator[VerifiedBlock]]
    scope: Scope | None


def folder_to_audit(run: PathLike | None, network: PathLike | None) -> RunFolder:
    """Open the folder. With a live channel it needs no ledger/, and may be left out."""
    if run is None:
        if network is None:
            raise InputError("name the folder that a run wrote, or a live channel with --network")
        return RunFolder(Path(os.devnull))
    if network is not None and (path := Path(run).expanduser()).is_dir():
        return RunFolder(path)
    return RunFolder.existing(run)


def block_source(
    folder: RunFolder, network: Path | None, task: str | None, checkpoints: Sequence[Checkpoint]
) -> BlockSource:
    """Choose the blocks. On a live channel the task is `task`, else the export's, else the checkpoints', else all."""
    if network is None and task is not None:
        raise InputError("--task chooses among the tasks of a live channel, so it needs --network")
    if network is None or (task is None and holds_ledger(folder)):
        return BlockSource(partial(verified_blocks, folder, network), tasks_in_scope(folder))
    if task is None and not checkpoints:
        return BlockSource(partial(channel_blocks, network), None)
    ancestry: dict[str, list[str]] = {}
    with suppress(BrokenChain):  # The audit itself reports it.
        _list_tasks(network, ancestry)
        if task is not None and task not in ancestry:
            raise InputError(f"the channel has no task {task!r:.70}. {suggestion(task, list(ancestry)[-50:])}")
    task = task or _task_of(checkpoints, channel_trust_roots(network, ancestry))
    if task not in ancestry:
        return BlockSource(partial(channel_blocks, network), None)
    tasks = [*ancestry[task][:-1], series_of(task)]
    return BlockSource(partial(channel_blocks, network, tasks), Scope(tasks))


def _list_tasks(network: Path, ancestry: dict[str, list[str]]) -> None:
    """Map each task of the channel to a list of the tasks that it repairs, followed by itself."""
    for block in channel_blocks(network):
        for transaction in block.transactions:
            if isinstance(task := transaction.record, Task):
                before = ancestry.get(task.repairs.task_id, []) if task.repairs else []
                ancestry.setdefault(task.task_id, [*before, task.task_id])


def _task_of(checkpoints: Sequence[Checkpoint], trust_roots: dict[str, str]) -> str | None:
    """Return the task that the checkpoints belong to. A trust root covers the name of its task."""
    known_roots = {checkpoint.trust_root for checkpoint in checkpoints}
    tasks = [task for task, root in trust_roots.items() if root in known_roots]
    if len(tasks) > 1:
        raise InputError(f"the checkpoints are of several tasks. Choose one with --task: {', '.join(tasks[-50:])}")
    return tasks[0] if tasks else None
