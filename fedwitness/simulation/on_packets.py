"""Puts a run's nodes in network namespaces, routed by the packet interceptor. Needs the extra `packets`."""

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

from fedwitness.fl_nodes.events import Emit
from fedwitness.interceptor.actions import Modify
from fedwitness.interceptor.packets.capture import Capture
from fedwitness.interceptor.packets.queues import overflows
from fedwitness.interceptor.packets.router import Router
from fedwitness.interceptor.packets.rules import MTU, Layout
from fedwitness.interceptor.packets.shaping import Limits
from fedwitness.interceptor.taps import PacketTap, Selector, Tap
from fedwitness.network.consortium import SERVER
from fedwitness.network.namespaces import NamespaceError
from fedwitness.network.routed import PORTS, SUBNETS, RoutedNetwork, Side

from ..runs.events import PacketsCounted
from ..runs.folder import RunFolder
from ..scenarios.schema import Scenario
from .node_network import Place

_HARNESS_ADDRESS = SUBNETS["clients"][-2]
_TRIAL_SECONDS = 20.0


class PacketNetwork:
    """Nodes in network namespaces. Creating one raises `NamespaceError` unless the router can change a packet."""

    def __init__(self, scenario: Scenario, folder: RunFolder, emit: Emit) -> None:
        self.listeners: list[socket.socket] = []
        self._folder = folder
        self._emit = emit
        self._network = RoutedNetwork()
        check_router(self._network)
        self._addresses = {SERVER: SUBNETS["server"][1]}
        self._addresses |= {name: SUBNETS["clients"][n] for n, name in enumerate(scenario.client_ids, start=1)}
        self._names = {str(address): name for name, address in self._addresses.items()}
        self._ports: dict[str, int] = {}
        self._free_ports = iter(PORTS[1:])
        self._links = {
            client: Limits(link.bandwidth and link.bandwidth * 1e6 / 8, link.latency, link.loss)
            for link in scenario.network.links
            for client in scenario.named_clients(link.clients)
        }
        self._capture = self._network.router.call(Capture) if scenario.network.pcap else None

    def listen(self, names: Sequence[str], *, is_gateway: bool = False) -> socket.socket:
        port = next(self._free_ports)
        self._ports |= dict.fromkeys(names, port)
        if is_gateway:
            self._addresses |= dict.fromkeys(names, SUBNETS["server"][256 + port - PORTS[0]])
        side: Side = "server" if self._addresses[names[0]] in SUBNETS["server"] else "clients"
        return self._network.listen(side, port)

    def interceptor(self, taps: Sequence[Tap], packet_taps: Sequence[PacketTap]) -> Callable[[], None]:
        layout = Layout(self._addresses, PORTS, self._network.interfaces)
        router = self._network.router.call(partial(Router, layout, taps, packet_taps, self._links))
        self._network.install(router.firewall)
        return router.serve

    def address(self, name: str) -> str:
        return str(self._addresses[name])  # With no port, which depends on the number of workers.

    async def admit(self, name: str, sock: socket.socket) -> tuple[str, str]:
        caller, callee = (self._names.get(address[0], "") for address in (sock.getpeername(), sock.getsockname()))
        return caller, callee

    def dial(self, caller: str, callee: str, address: str, timeout: float) -> socket.socket:
        if address != self.address(callee):
            raise ConnectionRefusedError(f"{callee} published an address that is not its own")
        return self.dial_gateway(caller, callee, address, timeout)

    def dial_gateway(self, caller: str | None, gateway: str, address: str, timeout: float) -> socket.socket:
        source = self._addresses[caller] if caller else _HARNESS_ADDRESS
        return self._network.connect(source, (str(self._addresses[gateway]), self._ports[gateway]), timeout)

    def enter(self, place: Place) -> None:
        (self._network.router if place == "router" else self._network.sides[place]).enter()

    @contextmanager
    def observing(self) -> Iterator[None]:
        is_over = threading.Event()
        with ThreadPoolExecutor(1) as background:
            saving = self._capture and background.submit(self._capture.save, self._folder.new_pcap(), is_over.is_set)
            try:
                yield
            finally:
                is_over.set()
        overflowed = self._network.router.call(overflows)
        self._emit(PacketsCounted(overflowed=overflowed, uncaptured=saving.result() if saving else None))


def check_router(network: RoutedNetwork) -> None:
    """Send a trial packet through the router, and raise `NamespaceError` unless it arrives changed.

    Where a kernel discards a changed packet, TCP resends the original, and an attack would seem harmless.
    """
    sent, ends = b"a" * (2 * MTU), {"caller": _HARNESS_ADDRESS, "callee": SUBNETS["server"][-2]}
    tap = Tap(lambda chunk, _: Modify(chunk.data.upper()), requests=Selector([({"caller"}, {"callee"})]))
    is_over = threading.Event()
    try:
        router = network.router.call(partial(Router, Layout(ends, PORTS, network.interfaces), [tap]))
        with closing(router), network.listen("server", PORTS[0]) as listener, ThreadPoolExecutor(1) as background:
            network.install(router.firewall)
            serving = background.submit(router.serve, lambda: not is_over.is_set())
            try:
                listener.settimeout(_TRIAL_SECONDS)
                target = str(ends["callee"]), PORTS[0]
                with (
                    network.connect(_HARNESS_ADDRESS, target, _TRIAL_SECONDS) as caller,
                    listener.accept()[0] as callee,
                ):
                    caller.sendall(sent)
                    callee.settimeout(_TRIAL_SECONDS)
                    with callee.makefile("rb") as stream:
                        received = stream.read(len(sent))
            finally:
                is_over.set()
                serving.result()
    except OSError as error:
        raise NamespaceError(f"a trial packet did not get through this kernel's packet queue ({error})") from None
    if received != sent.upper():
        raise NamespaceError("a trial packet was changed in the router, but arrived as it had been sent")
