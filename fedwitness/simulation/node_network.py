"""Connects a simulated run's nodes. The default is on loopback, with the relay between those that an attack targets."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Literal, Protocol

from fedwitness.interceptor.preamble import Dialer, Upstream
from fedwitness.interceptor.relay import Relay
from fedwitness.interceptor.taps import Flow, PacketTap, Tap
from fedwitness.ledger_gateway.transport.addresses import address_of, listen_on_loopback, open_socket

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

    async def admit(self, name: str, sock: socket.socket) -> tuple[str, str]:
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
    """Nodes on loopback, whose flows pass the relay if a tap selects them. It would leave the others as they are."""

    def __init__(self) -> None:
        self.listeners = [listen_on_loopback()]
        self._taps: Sequence[Tap] = ()
        self._upstreams: dict[str, Upstream] = {}
        self._gateways: dict[str, str] = {}
        self._dialer = Dialer(self.listeners[0].getsockname(), self._upstreams, self._is_tapped)

    def listen(self, names: Sequence[str], *, is_gateway: bool = False) -> socket.socket:
        listener = listen_on_loopback()
        upstream = Upstream(listener.getsockname(), "") if is_gateway else Upstream(listener.getsockname())
        self._upstreams |= dict.fromkeys(names, upstream)
        if is_gateway:
            self._gateways |= dict.fromkeys(names, address_of(listener))
        return listener

    def interceptor(self, taps: Sequence[Tap], packet_taps: Sequence[PacketTap]) -> Callable[[], None]:
        self._taps = taps
        return partial(_serve, Relay(self.listeners[0], self._upstreams, taps))

    def address(self, name: str) -> str:
        return self._gateways.get(name, self._dialer.address)

    async def admit(self, name: str, sock: socket.socket) -> tuple[str, str]:
        return await self._upstreams[name].admit(sock, self._is_tapped)

    def dial(self, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
        return self._dialer(caller, callee, address, timeout)

    def dial_gateway(self, caller: str | None, gateway: str, address: str, timeout: float) -> socket.socket:
        if caller and self._is_tapped(caller, gateway):
            return self._dialer(caller, gateway, self._dialer.address, timeout)
        return open_socket(address, timeout)

    def enter(self, place: Place) -> None:
        """Do nothing, since all processes share the host's loopback."""

    def observing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _is_tapped(self, caller: str, callee: str) -> bool:
        flow = Flow(0, caller, callee)
        return any(tap.requests.matches(flow) or tap.replies.matches(flow) for tap in self._taps)


def _serve(relay: Relay) -> None:
    # Not asyncio.run, which on a failure would tear down every connection.
    asyncio.new_event_loop().run_until_complete(relay.serve())
