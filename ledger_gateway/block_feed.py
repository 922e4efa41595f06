"""Hands a consortium's members the blocks of its ledger, so that each can keep and audit a copy."""

import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import Field

from fedwitness.chaincode.envelope import Identity, open_envelope, to_base64
from fedwitness.chaincode.records import Strict, Whole
from fedwitness.chaincode.refusal import Refusal
from fedwitness.chaincode.task_ids import series_of

from .ledger import PAGE_BYTES, Ledger, LedgerUnavailable

# a block's number -> the blocks from there on, as far as they are stored, each as one string of bytes
ReadBlocks = Callable[[int], Iterator[bytes]]


class BlocksQuery(Strict):
    """The parameters of `blocksGet`: the first block that is wanted, and the seconds to wait for it."""

    first: Annotated[Whole, Field(ge=0)]
    wait: Annotated[float, Field(ge=0)] = 0


class BlocksPage(Strict):
    """The answer to `blocksGet`: blocks from number `first` on, in base64.

    With no new block, it is the newest one that the caller may read, so that a fork shows even then.
    """

    first: Annotated[Whole, Field(ge=0)]
    blocks: list[str]
    #: The caller has every record that it may read once it has this block.
    last: Annotated[Whole, Field(ge=0)]


class BlockFeed:
    """Answers `blocksGet`. A caller may read up to the end of the last task of the series that it is a member of."""

    def __init__(self, ledger: Ledger, series: str, read: ReadBlocks) -> None:
        self._ledger = ledger
        self._series = series
        self._read = read
        self._lock = threading.Lock()
        self._searched = 0
        #: The id of each task and survey, in order, with the block in which it begins.
        self._tasks: dict[str, int] = {}

    def page(self, first: int, caller: Identity) -> dict[str, Any]:
        """Return the next page for `caller`. Raises `Refusal` if it is a member of no task."""
        last = self._last_for(caller)
        blocks, size, first = [], 0, min(first, last)
        for _, block in zip(range(first, last + 1), self._read(first), strict=False):
            blocks.append(to_base64(block))
            if (size := size + len(block)) >= PAGE_BYTES:
                break
        return BlocksPage(first=first, blocks=blocks, last=last).model_dump()

    def _last_for(self, caller: Identity) -> int:
        with self._lock:
            self._find_tasks()
            last, tasks = self._searched, list(self._tasks.items())
        for task_id, begins in reversed(tasks):
            try:
                self._ledger.evaluate("nodeGet", {"task_id": task_id, "node_id": "none"}, caller)
                return last
            except Refusal as refusal:
                if refusal.reason == "retired-key":
                    raise
            last = begins - 1
        raise Refusal("not-a-member", f"{caller.node_id} is no member of {self._series}")

    def _find_tasks(self) -> None:
        while self._searched < self._ledger.last_block:
            envelopes, through = self._ledger.committed_after(self._searched)
            for envelope in envelopes:
                task_id = envelope["fields"]["task_id"]
                if task_id not in self._tasks and series_of(task_id) == self._series:
                    block = self._ledger.block_of(open_envelope(envelope, self._ledger.ledger_id).tx_id)
                    if block is None:
                        raise LedgerUnavailable(f"it lacks the block in which {task_id} begins")
                    self._tasks[task_id] = block
            self._searched = through
