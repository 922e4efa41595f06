"""The first bytes of a relayed connection, which name its two ends.

A caller sends them to the relay. The relay forwards them with the callee's secret, and the callee accepts
no connection without it, so no node can bypass the relay.
"""

import hmac
import secrets
import socket
import time
from dataclasses import dataclass, field
from typing import ClassVar

SIZE = 192
SECONDS = 30.0
_VERSION = "FW1"


class BadPreamble(ConnectionError):
    """A connection's preamble is missing or malformed, names an unknown node, or has the wrong secret."""


def encode(caller: str, callee: str, secret: str = "-") -> bytes:
    """Build a preamble of `SIZE` bytes."""
    return f"{_VERSION} {caller} {callee} {secret}".encode("ascii").ljust(SIZE)


def decode(preamble: bytes) -> tuple[str, str, str]:
    """Return a preamble's caller, callee and secret. Raises `BadPreamble`."""
    words = preamble.decode("latin-1").split()
    if len(preamble) != SIZE or not preamble.isascii() or len(words) != 4 or words[0] != _VERSION:
        raise BadPreamble("the connection did not start with a preamble")
    return words[1], words[2], words[3]


@dataclass(frozen=True)
class Upstream:
    """The address and secret of a listener behind the relay. With an empty secret, it is sent no preamble."""

    address: tuple[str, int]
    secret: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    def admit(self, sock: socket.socket) -> tuple[str, str]:
        """Read a new connection's preamble, check its secret, and return the caller and the callee."""
        preamble, deadline = b"", time.monotonic() + SECONDS
        while len(preamble) < SIZE and time.monotonic() < deadline and (more := sock.recv(SIZE - len(preamble))):
            preamble += more
        caller, callee, secret = decode(preamble)
        if not hmac.compare_digest(secret, self.secret):
            raise BadPreamble("the connection did not come through the relay")
        return caller, callee


@dataclass(frozen=True)
class Dialer:
    """Reaches other nodes through the relay, and refuses any other address that a node may publish."""

    relay: tuple[str, int]
    #: What a node behind the relay publishes. It holds no port, since a run that goes on gets another.
    address: ClassVar[str] = "relay"

    def __call__(self, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
        if address != self.address:
            raise ConnectionRefusedError(f"{callee} published an address that is not behind the relay")
        sock = socket.create_connection(self.relay, timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(encode(caller, callee))
        return sock
