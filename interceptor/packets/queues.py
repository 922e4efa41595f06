"""The kernel's packet queues, in the namespace of the thread that opens them."""

import errno
import socket
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from netfilterqueue import NetfilterQueue

MAX_QUEUED = 2**16
_BUFFER_BYTES = 2**26
_AT_A_TIME = 64


class Queue:
    """One NFQUEUE, which passes each packet to `on_packet`."""

    def __init__(self, number: int, on_packet: Callable[[Any], None], length: int = MAX_QUEUED) -> None:
        self._queue: Any = NetfilterQueue()
        with warnings.catch_warnings():
            # Without root the buffer is smaller. Whatever then does not fit is counted by `overflows`.
            warnings.simplefilter("ignore", RuntimeWarning)
            self._queue.bind(number, on_packet, max_len=length, sock_len=_BUFFER_BYTES)
        self._socket = socket.fromfd(self._queue.get_fd(), socket.AF_NETLINK, socket.SOCK_RAW)
        self._left = 0

    def fileno(self) -> int:
        return self._socket.fileno()

    def handle_some(self) -> None:
        """Handle a limited batch of packets, so that a long transfer does not starve the other queue or the timers."""
        self._left = _AT_A_TIME
        self._queue.run_socket(self)

    def recv(self, size: int) -> bytes:
        """Read as a socket would, for `run_socket`, but report no more data once the batch is used up."""
        self._left -= 1
        if self._left < 0:
            raise BlockingIOError(errno.EAGAIN, "it is another's turn")
        return self._socket.recv(size, socket.MSG_DONTWAIT)

    def close(self) -> None:
        self._queue.unbind()
        self._socket.close()


def overflows() -> int:
    """Return how many packets the kernel lost because a queue, or the buffer to it, was full."""
    rows = Path("/proc/thread-self/net/netfilter/nfnetlink_queue").read_text("ascii").splitlines()
    return sum(int(count) for row in rows for count in row.split()[5:7])
