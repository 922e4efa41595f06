"""Keeps the server and the workers in step through shared memory, so that a crash changes no result."""

import multiprocessing
from collections.abc import Collection, Sequence

from .heartbeats import wait_until


class Rendezvous:
    """Which round the workers start in, and which clients have answered. Create it before the processes fork."""

    def __init__(self, client_ids: Sequence[str], workers: int) -> None:
        self._indices = {client: index for index, client in enumerate(client_ids)}
        self._answered_in = multiprocessing.RawArray("q", len(client_ids))
        self._gave_up_in = multiprocessing.RawArray("q", [-1] * len(client_ids))
        self._is_waiting = multiprocessing.RawArray("b", workers)
        self._start = multiprocessing.RawArray("q", 2)

    def start_at(self, round_id: int, after_block: int) -> None:
        """Let the workers start in that round, reading the ledger after that block. Only the first call counts."""
        if not self._start[0]:
            self._start[1], self._start[0] = after_block, round_id

    def are_workers_ready(self) -> bool:
        """Return whether every worker has called `await_start`."""
        return all(self._is_waiting)

    def await_start(self, worker: int) -> tuple[int, int]:
        """Wait until the server and the interceptor are ready. Returns the arguments of `start_at`."""
        self._is_waiting[worker] = True
        wait_until(lambda: self._start[0] > 0)
        return self._start[0], self._start[1]

    def answer(self, client: str, round_id: int) -> None:
        """Record that the client has answered in that round."""
        self._answered_in[self._indices[client]] = round_id

    def have_answered(self, clients: Collection[str], round_id: int) -> bool:
        """Return whether all these clients have answered in that round, or in a later one."""
        return all(self._answered_in[self._indices[client]] >= round_id for client in clients)

    def give_up(self, client: str, round_id: int) -> None:
        """Record that the client will not answer in that round, so that nobody waits for it."""
        self._gave_up_in[self._indices[client]] = round_id
        self.answer(client, round_id)

    def has_given_up(self, client: str, round_id: int) -> bool:
        """Return whether `give_up` was called for the client in that round."""
        return bool(self._gave_up_in[self._indices[client]] == round_id)
