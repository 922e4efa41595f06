"""Copies the blocks from a node's gateway as they come, on a thread, and stops the node at a fork."""

import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from types import TracebackType
from typing import Any, Self

from fedwitness.chaincode.envelope import from_base64
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.randomness import leave_libraries_alone
from fedwitness.ledger_gateway.block_feed import BlocksPage
from fedwitness.ledger_gateway.client import GatewayError
from fedwitness.ledger_gateway.ledger import BrokenChain, Receipt, VerifiedBlock

from ..auditing.audit import damage_in_words
from ..errors import DamagedLedger, FedwitnessError, RunFailed
from .config import NodeConfig
from .connections import RetryingGatewayClient
from .ledger_copy import Fork, LedgerCopy
from .receipts import Receipts
from .status import Status

_POLL_SECONDS = 5.0
# While nothing waits for it, it lets blocks gather for this long, so that a gateway is not called for each.
_GATHER_SECONDS = 0.25
_RETRY_SECONDS = 0.05
_CLOSE_SECONDS = 10.0


class AuditStop(FedwitnessError):
    """A node has found a proof against the server or the ledger, and takes no more part."""


class Closed(Exception):
    """The node is ending, and its follower with it."""


class LedgerFollower(ABC):
    """Follows the ledger for as long as its `with` block lasts, and ends that block if it must stop.

    Enter it on the main thread. It first reads the blocks that the folder has, and then those of the gateway.
    """

    def __init__(self, config: NodeConfig, gateway: RetryingGatewayClient, series: str, status: Status) -> None:
        self._home, self._gateway, self._status = config.home, gateway, status
        self._copy = LedgerCopy(config.home, gateway.gateway.ledger_id, series)
        self._kept = self._copy.checkpoint()
        self._receipts = Receipts(config.own_state / "receipts.json", config.name)
        #: The number of blocks that are checked and stored.
        self.height = 0
        self._unstored: list[bytes] = []
        self._last: VerifiedBlock | None = None
        self._changed = threading.Condition()
        self._working = threading.Lock()
        self._waiting = 0
        self._is_closed = False
        self._failure: Exception | None = None

    @abstractmethod
    def _take(self, block: VerifiedBlock) -> None:
        """Do the role's work on the next block, before it is stored. It may call `_pause`, and raise `AuditStop`."""

    def _after_storing(self) -> None:  # noqa: B027
        """Called when all blocks so far are stored, before any wait for them ends."""

    def _end(self) -> None:  # noqa: B027
        """Called last, if the node ends in order."""

    def __enter__(self) -> Self:
        signal.signal(signal.SIGUSR1, self._interrupt)
        self._gateway.observer = self
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._working.acquire(timeout=_CLOSE_SECONDS):  # It is kept, so that the thread writes no more.
            try:
                if not (kind or self._failure):
                    self._end()
            finally:
                self._copy.close()
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self._failure:
            raise self._failure from None

    def before_submitting(self, fields: dict[str, Any]) -> None:
        """Called by the gateway client with each record that the node is about to sign."""
        self.raise_if_stopped()

    def add_receipt(self, receipt: Receipt) -> None:
        """Called by the gateway client with each receipt."""
        self._receipts.add(receipt)

    def catch_up(self, patience: float = 60.0) -> None:
        """Wait until it has checked all that the gateway has for it now. Raises if it has stopped, or is stuck."""
        page = self._page(self.height, 0)
        while page and (height := self.height) <= page.last:
            if not self.wait_until(lambda: self.height > height, patience):
                why = "; ".join(self._status.health().troubles) or "the gateway does not send it"
                raise RunFailed(f"it could not check block {height}: {why}. Start it again to go on.")
        try:
            for number, block in islice(_numbered(self._page(max(self.height - 1, 0), 0)), 1):
                with self._stopping_at_a_fork(number, block):
                    self._copy.compare(number, block)
            self._require_receipts()
        except AuditStop as stop:
            self._fail(stop)
        self.raise_if_stopped()

    def wait_until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        """Have it read on without pause until the condition holds. Returns False if the time ran out."""
        with self._changed:
            self._waiting += 1
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: self._failure or self._is_closed or condition(), seconds)
            finally:
                self._waiting -= 1
        self.raise_if_stopped()
        return condition()

    def _pause(self, seconds: float) -> None:
        """Store the blocks so far, and wait. Raises `Closed` if the node ends."""
        self._store()
        with self._changed:
            if self._changed.wait_for(lambda: self._is_closed, seconds):
                raise Closed

    def _run(self) -> None:
        leave_libraries_alone()
        try:
            with self._working:
                self._read_stored()
            while not (self._is_closed or self._failure):
                self._read_on()
        except Closed:
            pass
        except Exception as error:
            if not self._is_closed or isinstance(error, AuditStop):
                self._fail(error)
        self._end_main_thread()

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _end_main_thread(self) -> None:
        """Raise the failure in the main thread, wherever that waits. Once more if something there has caught it."""
        with self._changed:
            while not self._is_closed:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
                self._changed.wait_for(lambda: self._is_closed, _CLOSE_SECONDS)

    def _interrupt(self, *_: object) -> None:
        if not self._is_closed:
            self.raise_if_stopped()

    def _read_stored(self) -> None:
        try:
            for block in self._copy.stored():
                self._add(block, is_stored=True)
        except BrokenChain as damage:
            raise self._own_damage(damage_in_words(damage)) from None
        self._store()

    def _read_on(self) -> None:
        page, before = self._page(self.height, _POLL_SECONDS if self.height else 0), self.height
        with self._working:
            for number, block in _numbered(page):
                with self._stopping_at_a_fork(number, block):
                    if number < self._next:
                        self._copy.compare(number, block)
                    else:
                        self._add(block)
            self._store()
            self._require_receipts()
        if not page or self.height > page.last:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed, _GATHER_SECONDS)
        if self.height == before:
            time.sleep(_RETRY_SECONDS)

    @property
    def _next(self) -> int:
        return self._last.number + 1 if self._last else 0

    def _add(self, block: bytes, *, is_stored: bool = False) -> None:
        if self._is_closed:
            self._pause(0)
        try:
            verified, kept = self._copy.verify(block), self._kept
        except BrokenChain:
            self._store()  # So that the checkpoint covers the block that this one does not follow.
            raise
        if kept and kept.height == verified.number + 1 and kept.head not in (verified.hash, verified.head):
            raise BrokenChain("checkpoint-head", verified.number, f"it contradicts {self._home.checkpoint}")
        stop = None
        try:
            self._take(verified)
        except AuditStop as error:
            stop = error
        self._last, self._unstored = verified, [] if is_stored else [*self._unstored, block]
        self._receipts.see(verified)
        if stop:  # The block is the evidence.
            self._copy.store(self._unstored, verified)
            raise stop

    def _store(self) -> None:
        if self._last and self.height < self._next:
            try:
                self._copy.store(self._unstored, self._last)
            except Fork as fork:
                raise self._fork(fork.number, fork.block) from None
            self._unstored = []
            self._require_receipts()
            self._after_storing()
            with self._changed:
                self.height = self._next
                self._changed.notify_all()

    def _require_receipts(self) -> None:
        if receipt := self._receipts.contradicted():
            raise AuditStop(
                f"it stops at a fork. The gateway acknowledged its record {receipt.tx_id[:12]} in block "
                f"{receipt.block}, and that block in {self._home.ledger} does not hold it."
            )

    @contextmanager
    def _stopping_at_a_fork(self, number: int, block: bytes) -> Iterator[None]:
        try:
            yield
        except BrokenChain as damage:
            raise self._fork(number, block, damage_in_words(damage)) from None
        except Fork as fork:
            raise self._fork(fork.number, fork.block) from None

    def _fork(self, number: int, block: bytes, why: str = "") -> AuditStop:
        """Keep the gateway's history up to that block beside its own, so that anyone can compare the two."""
        with suppress(BrokenChain, GatewayError):
            self._copy.keep_fork(chain(islice(self._gateways_blocks(), number), [block]))
        return AuditStop(
            "it stops at a fork: the gateway shows a history that does not go on from its own. "
            f"{why or f'Its block {number} is not the one kept here.'} "
            f"The evidence: fedwitness audit {self._copy.fork_folder.path} --checkpoint {self._home.checkpoint}"
        )

    def _gateways_blocks(self) -> Iterator[bytes]:
        first = 0
        while (page := self._page(first, 0)) and page.first == first and page.blocks:
            yield from (block for _, block in _numbered(page))
            first += len(page.blocks)

    def _own_damage(self, why: str) -> DamagedLedger:
        return DamagedLedger(f"its copy of the ledger is not as it was written. {why} Move {self._home.ledger} away.")

    def _page(self, first: int, wait: float) -> BlocksPage | None:
        """Return the next blocks, or None while the node is a member of no task."""
        try:
            page = parse(BlocksPage, self._gateway.call("blocksGet", first=first, wait=wait))
        except Refusal as refusal:
            if refusal.reason == "not-a-member":
                return None
            raise GatewayError(f"the gateway hands out no blocks: {refusal}") from None
        if page.first > first:
            raise GatewayError(f"the gateway was asked for block {first}, and sent block {page.first}")
        return page


def _numbered(page: BlocksPage | None) -> Iterator[tuple[int, bytes]]:
    return enumerate(map(from_base64, page.blocks), page.first) if page else iter(())
