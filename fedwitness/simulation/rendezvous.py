"""What the server and the workers tell each other off the network, so that a crash changes no result."""

import multiprocessing
from collections.abc import Collection, Sequence

from .heartbeats import wait_until


class Rendezvous:
    """Made before the processes fork."""

    def __init__(self, client_ids: Sequence[str], workers: int) -> None:
        self._places = {client: place for place, client in enumerate(client_ids)}
        self._answered_in = multiprocessing.RawArray("q", len(client_ids))
        self._gave_up_in = multiprocessing.RawArray("q", [-1] * len(client_ids))
        self._is_waiting = multiprocessing.RawArray("b", workers)
        self._start = multiprocessing.RawArray("q", 2)

    def start_at(self, round_id: int, after_block: int) -> None:
        if not self._start[0]:
            self._start[1], self._start[0] = after_block, round_id

    def are_workers_ready(self) -> bool:
        return all(self._is_waiting)

    def await_start(self, worker: int) -> tuple[int, int]:
        """Until the server and the interceptor are ready for this round."""
        self._is_waiting[worker] = True
        wait_until(lambda: self._start[0] > 0)
        return self._start[0], self._start[1]

    def answer(self, client: str, round_id: int) -> None:
        self._answered_in[self._places[client]] = round_id

    def have_answered(self, clients: Collection[str], round_id: int) -> bool:
        return all(self._answered_in[self._places[client]] >= round_id for client in clients)

    def give_up(self, client: str, round_id: int) -> None:
        self._gave_up_in[self._places[client]] = round_id
        self.answer(client, round_id)

    def has_given_up(self, client: str, round_id: int) -> bool:
        return bool(self._gave_up_in[self._places[client]] == round_id)
