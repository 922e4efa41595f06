"""Lets long polls wait for a ledger's next block, with no thread for each."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class BlockWaiters:
    """Those who wait, on any event loop. The ledger calls `wake` after each block, from any thread."""

    def __init__(self, last_block: Callable[[], int]) -> None:
        self._last_block = last_block
        self._waiting: set[asyncio.Future[None]] = set()

    async def wait(self, after: int, seconds: float) -> None:
        """Return when there is a block past number `after`, or when the time is up."""
        loop = asyncio.get_running_loop()
        self._waiting.add(woken := loop.create_future())
        timer = loop.call_later(seconds, _finish, woken)
        try:
            if self._last_block() <= after:
                await woken
        finally:
            timer.cancel()
            self._waiting.remove(woken)

    def wake(self) -> None:
        for woken in self._waiting.copy():
            with suppress(RuntimeError):  # Its loop has just closed.
                woken.get_loop().call_soon_threadsafe(_finish, woken)


def _finish(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)
