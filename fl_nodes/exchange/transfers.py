"""Runs transfers side by side, so that one that stalls holds up no other."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

MAX_OPEN = 1024
_WINDOW = 8
_PATIENCE_SECONDS = 0.1


class Transfers:
    """Runs jobs a few at a time, since a thousand handshakes would starve each other into false timeouts.

    A transfer that is still running after a tenth of a second gives its place to the next.
    """

    def __init__(self, most_open: int) -> None:
        self._pool = ThreadPoolExecutor(most_open)
        self._recent: dict[Future[Any], float] = {}
        self._turn = threading.Lock()

    def start(self, job: Callable[[], Result]) -> Future[Result]:
        with self._turn:
            while True:
                now = time.monotonic()
                self._recent = {f: end for f, end in self._recent.items() if end > now and not f.done()}
                if len(self._recent) < _WINDOW:
                    break
                wait(self._recent, min(self._recent.values()) - now, FIRST_COMPLETED)
            future = self._pool.submit(job)
            self._recent[future] = now + _PATIENCE_SECONDS
            return future

    def as_done(self, jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        """Yield the results in the order that they come. Jobs start only while the caller keeps up."""
        running: set[Future[Result]] = set()
        for job in jobs:
            running.add(self.start(job))
            done = [future for future in running if future.done()]
            running.difference_update(done)
            yield from (future.result() for future in done)
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in finished)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
