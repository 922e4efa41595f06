"""Connects a simulated run's nodes. The default is on loopback, through the relay."""

import asyncio
import socket
from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal, Protocol

from fedwitness.interceptor.preamble import Dialer, Upstream
from fedwitness.interceptor.relay import Relay
from fedwitness.interceptor.taps import PacketTap, Tap
from fedwitness.ledger_gateway.transport.calling import open_socket
from fedwitness.ledger_gateway.transport.serving import address_of, listen_on_loopback

Place = Literal["server", "clients", "router"]


class NodeNetwork(Protocol):
    """How nodes listen and dial. It is created, and opens every listener, before the processes fork.

    Gateways have names, as nodes do.
    """

    #: The interceptor's own listeners.
    listeners: list[socket.socket]

    def listen(self, names: Sequence[str], *, is_gateway: bool = False) -> socket.socket:
        """Open one listener for all of `names`."""

    def interceptor(self, taps: Sequence[Tap], packet_taps: Sequence[PacketTap]) -> Callable[[], None]:
        """Return the function that the interceptor's process runs."""

    def address(self, name: str) -> str:
        """Return the address that others dial to reach `name`."""

    def admit(self, name: str, sock: socket.socket) -> tuple[str, str]:
        """Return the caller and the callee of a connection to the listener of `name`."""

    def dial(self, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
        """Connect one node to another, through the interceptor."""

    def dial_gateway(self, caller: str | None, gateway: str, address: str, timeout: float) -> socket.socket:
        """Connect a node to a gateway. Without `caller` it is the harness's connection, which no attack sees."""

    def enter(self, place: Place) -> None:
        """Move this process to its part of the network. Call it at the start of a role's process."""

    def observing(self) -> AbstractContextManager[None]:
        """Capture and count traffic in the launcher, for as long as the roles run."""


class RelayNetwork:
    """Nodes on loopback, which reach each other through the relay. Only those in `tapped` reach their gateway so."""

    def __init__(self, tapped: Set[str]) -> None:
        self.listeners = [listen_on_loopback()]
        self._tapped = tapped
        self._upstreams: dict[str, Upstream] = {}
        self._gateways: dict[str, str] = {}
        self._dialer = Dialer(self.listeners[0].getsockname())

    def listen(self, names: Sequence[str], *, is_gateway: bool = False) -> socket.socket:
        listener = listen_on_loopback()
        upstream = Upstream(listener.getsockname(), "") if is_gateway else Upstream(listener.getsockname())
        self._upstreams |= dict.fromkeys(names, upstream)
        if is_gateway:
            self._gateways |= dict.fromkeys(names, address_of(listener))
        return listener

    def interceptor(self, taps: Sequence[Tap], packet_taps: Sequence[PacketTap]) -> Callable[[], None]:
        return partial(_serve, Relay(self.listeners[0], self._upstreams, taps))

    def address(self, name: str) -> str:
        return self._gateways.get(name, self._dialer.address)

    def admit(self, name: str, sock: socket.socket) -> tuple[str, str]:
        return self._upstreams[name].admit(sock)

    def dial(self, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
        return self._dialer(caller, callee, address, timeout)

    def dial_gateway(self, caller: str | None, gateway: str, address: str, timeout: float) -> socket.socket:
        if caller and caller in self._tapped:
            return self._dialer(caller, gateway, self._dialer.address, timeout)
        return open_socket(address, timeout)

    def enter(self, place: Place) -> None:
        """Do nothing, since all processes share the host's loopback."""

    def observing(self) -> AbstractContextManager[None]:
        return nullcontext()


def _serve(relay: Relay) -> None:
    # Not asyncio.run, which on a failure would tear down every connection.
    asyncio.new_event_loop().run_until_complete(relay.serve())
