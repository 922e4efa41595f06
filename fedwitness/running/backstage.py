"""What the processes of an experiment tell each other off the network, so that a crash changes no result."""

import multiprocessing
import time
from collections.abc import Callable, Collection, Sequence

BEAT_SECONDS = 0.05
_POLL_SECONDS = 0.002
# The launcher ends a run far sooner than this after one of its processes has died.
_ROLL_CALL_SECONDS = 10.0


class Backstage:
    """Made before the processes fork."""

    def __init__(self, client_ids: Sequence[str], processes: int, workers: int) -> None:
        self._places = {client: place for place, client in enumerate(client_ids)}
        self._answered_in = multiprocessing.RawArray("q", len(client_ids))
        self._beats = multiprocessing.RawArray("q", processes)
        self._is_waiting = multiprocessing.RawArray("b", workers)
        self._start = multiprocessing.RawArray("q", 2)

    def beat(self, process: int) -> None:
        self._beats[process] += 1

    def call_the_roll(self) -> None:
        """Before a node signs that a transfer failed. If a death was the cause, the run ends while it waits here."""
        before = list(self._beats)
        _await(lambda: all(now > then for now, then in zip(self._beats, before, strict=True)), _ROLL_CALL_SECONDS)

    def start_at(self, round_id: int, after_block: int) -> None:
        if not self._start[0]:
            self._start[1], self._start[0] = after_block, round_id

    def await_workers(self, seconds: float = float("inf")) -> bool:
        _await(lambda: all(self._is_waiting), seconds)
        return all(self._is_waiting)

    def await_start(self, worker: int) -> tuple[int, int]:
        """Until the server and the interceptor are ready for this round."""
        self._is_waiting[worker] = True
        _await(lambda: self._start[0] > 0, float("inf"))
        return self._start[0], self._start[1]

    def has_answered(self, client: str, round_id: int) -> None:
        self._answered_in[self._places[client]] = round_id

    def await_answers(self, clients: Collection[str], round_id: int, seconds: float) -> None:
        places = [self._places[client] for client in clients]
        _await(lambda: all(self._answered_in[place] >= round_id for place in places), seconds)


def _await(condition: Callable[[], bool], seconds: float) -> None:
    started = time.monotonic()
    while not condition() and (waited := time.monotonic() - started) < seconds:
        time.sleep(min(max(_POLL_SECONDS, waited / 50), BEAT_SECONDS))
