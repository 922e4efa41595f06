"""The calls that a client makes to the server outside the ledger, and the server's short answers."""

from collections.abc import Iterable
from contextlib import suppress

from fedwitness.fl_nodes.exchange.routes import Exchange, Remote
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.ledger_gateway.identity import Signer

#: `/here/N` asks to take part, in sums of at least N clients. With 0, the client also accepts a plain task.
#: Releases before 0.3.0 know only the bare `/here`.
HERE = "/here"
#: The client stops, since its config does not fit the task.
LEAVING = "/leaving"
#: The client needs nothing more from the server.
DONE = "/done"
#: Asks for the number of the consortium's current task. Releases before 0.5.0 have only one.
TASK = "/task"
NUMBER_BYTES = 4

REMOVED, WANTED, TOO_LATE, NOT_SECURE, SUMS_TOO_FEW = b"0", b"1", b"2", b"3", b"4"


class ServerCalls:
    """Makes a client's calls. An answer is None if the server cannot be reached."""

    def __init__(self, exchange: Exchange, signer: Signer, servers: Iterable[Remote], floor: int) -> None:
        self._exchange = exchange
        self._signer = signer
        self._servers = servers
        self._floor = floor

    def here(self) -> bytes | None:
        return self._call(f"{HERE}/{self._floor}") or self._call(HERE)

    def accepting(self) -> None:
        """Say that it takes part in the task as it is, which may be a plain one that it had joined before."""
        self._call(f"{HERE}/0")

    def leaving(self) -> None:
        self._call(LEAVING)

    def done(self) -> None:
        self._call(DONE)

    def task_number(self) -> int:
        """Return the number of the task that the server says it is at, or 0. Only the ledger can confirm that."""
        return int.from_bytes(self._call(TASK, NUMBER_BYTES) or b"")

    def _call(self, path: str, size: int = 1) -> bytes | None:
        for server in self._servers:
            with suppress(UnusableModel):
                return b"".join(self._exchange.download(self._signer, server, path, size))
        return None
