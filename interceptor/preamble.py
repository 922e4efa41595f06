"""The first bytes of a connection between a run's nodes, which name its two ends.

A flow that a tap selects goes to the relay, which passes the preamble on with the callee's secret. The callee accepts
no such flow without that secret, so no node can bypass a tap. Any other flow goes straight to its callee.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

SIZE = 192
SECONDS = 30.0
_VERSION = "FW1"

# (caller, callee) -> whether their flows must pass the relay
IsTapped = Callable[[str, str], bool]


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

    async def admit(self, sock: socket.socket, is_tapped: IsTapped = lambda caller, callee: True) -> tuple[str, str]:
        """Read a new connection's preamble, check its secret if it needs one, and return the caller and the callee."""
        preamble, loop = b"", asyncio.get_running_loop()
        while len(preamble) < SIZE and (more := await loop.sock_recv(sock, SIZE - len(preamble))):
            preamble += more
        caller, callee, secret = decode(preamble)
        if is_tapped(caller, callee) and not hmac.compare_digest(secret, self.secret):
            raise BadPreamble("the connection did not come through the relay")
        return caller, callee


@dataclass(frozen=True)
class Dialer:
    """Reaches the nodes in `upstreams`, and refuses any other address that a node may publish."""

    relay: tuple[str, int]
    upstreams: Mapping[str, Upstream] = field(default_factory=dict, compare=False)
    is_tapped: IsTapped = lambda caller, callee: True
    #: What a node behind the relay publishes. It holds no port, since a run that goes on gets another.
    address: ClassVar[str] = "relay"

    def __call__(self, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
        if address != self.address:
            raise ConnectionRefusedError(f"{callee} published an address that is not behind the relay")
        if (is_direct := not self.is_tapped(caller, callee)) and callee not in self.upstreams:
            raise ConnectionRefusedError(f"{callee} is not a node of this run")
        sock = socket.create_connection(self.upstreams[callee].address if is_direct else self.relay, timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(encode(caller, callee))
        return sock
