"""Three namespaces: the server's side, the clients' side, and a router between them. No link leads out."""

import socket
from ipaddress import IPv4Address, IPv4Network
from typing import Literal

from fedwitness.interceptor.packets.rules import MTU

from .namespaces import Namespace

Side = Literal["server", "clients"]

SUBNETS: dict[Side, IPv4Network] = {"server": IPv4Network("10.1.0.0/16"), "clients": IPv4Network("10.128.0.0/9")}
PORTS = range(7000, 8000)

_BACKLOG = 4096


class RoutedNetwork:
    """Connects the server's and the clients' namespaces through the router's.

    A side accepts packets for its whole subnet, but sends every packet to the router. So each node has its
    own address at no cost, and even two nodes of one side reach each other only through the router.
    """

    def __init__(self) -> None:
        self.router = Namespace()
        self.sides = {side: Namespace() for side in SUBNETS}
        plain = {f"conf/{scope}/{key}": 0 for scope in ("all", "default") for key in ("rp_filter", "send_redirects")}
        self.router.configure(plain | {"ip_forward": 1})
        for number, (side, namespace) in enumerate(self.sides.items()):
            near, far = f"10.0.{number}.1", f"10.0.{number}.2"
            namespace.configure(plain | {"ip_forward": 0, "tcp_timestamps": 1})
            veth_pair = f"name to-{side} mtu {MTU} type veth peer name to-router mtu {MTU}"
            on_router = f"""
                link add {veth_pair} netns /proc/self/fd/{namespace.descriptor}
                address add {near}/30 dev to-{side}
                link set to-{side} up
                route add {SUBNETS[side]} via {far}
            """
            on_side = f"""
                link set lo up
                address add {far}/30 dev to-router
                link set to-router up
                route add default via {near}
                route add local {SUBNETS[side]} dev lo table 100
                rule add iif to-router lookup 100
            """
            self.router.run("ip", "-batch", "-", script=on_router, shared=[namespace.descriptor])
            namespace.run("ip", "-batch", "-", script=on_side)
        self.interfaces = tuple(f"to-{side}" for side in SUBNETS)

    def install(self, firewall: str) -> None:
        """Load iptables rules in the router's namespace."""
        self.router.run("iptables-restore", script=firewall)

    def listen(self, side: Side, port: int) -> socket.socket:
        """Listen on `port`, on every address of one side."""
        listener = self.sides[side].call(_any_address_socket)
        listener.bind(("", port))
        listener.listen(_BACKLOG)
        return listener

    def connect(self, source: IPv4Address, target: tuple[str, int], timeout: float) -> socket.socket:
        """Connect from `source` to `target`. The socket is made in its namespace, never on the host's network."""
        side = next(side for side, subnet in SUBNETS.items() if source in subnet)
        sock = self.sides[side].call(_any_address_socket)
        try:
            sock.bind((str(source), 0))
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.settimeout(timeout)
            sock.connect(target)
        except OSError:
            sock.close()
            raise
        return sock

    def close(self) -> None:
        for namespace in self.router, *self.sides.values():
            namespace.close()


def _any_address_socket() -> socket.socket:
    sock = socket.socket()
    sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    return sock
