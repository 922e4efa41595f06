"""Builds the router's firewall, which sends selected packets to the queues. All others stay in the kernel."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, collapse_addresses
from itertools import product

from ..taps import Selector

# Python is given at most 4,016 bytes of a packet.
MTU = 4000
# IP and TCP with timestamps. A packet no longer than this holds no data.
_HEADERS = 52


@dataclass(frozen=True)
class Layout:
    """The nodes' addresses, and the router's interfaces, each of which gets a queue for incoming packets.

    Every listener has a port in `ports`, and no caller has.
    """

    addresses: Mapping[str, IPv4Address]
    ports: range
    interfaces: tuple[str, ...]

    def networks(self, names: Set[str]) -> list[IPv4Network]:
        """Return the fewest networks that cover exactly these nodes' addresses."""
        return list(collapse_addresses(IPv4Network(self.addresses[name]) for name in names))


def firewall(layout: Layout, selectors: Iterable[Selector], shaped: Set[str]) -> str:
    """Return the rules, for iptables-restore. A queue with no listener drops its packets, so none passes unseen."""
    rules = [
        *(f"-A to-queue -i {name} -j NFQUEUE --queue-num {n}" for n, name in enumerate(layout.interfaces)),
        *(f"-A FORWARD -p tcp {end} {net} -j to-queue" for net in layout.networks(shaped) for end in ("-s", "-d")),
        f"-A FORWARD -p tcp --tcp-flags SYN,FIN,RST NONE -m length --length 0:{_HEADERS} -j ACCEPT",
        *dict.fromkeys(rule for selector in selectors for rule in _selecting(layout, selector)),
    ]
    return "\n".join(["*filter", ":FORWARD ACCEPT [0:0]", ":to-queue - [0:0]", *rules, "COMMIT", ""])


def _selecting(layout: Layout, selector: Selector) -> Iterator[str]:
    """Yield the rules for a selector.

    They cover both directions, since an offset depends on what the other end sent.
    """
    ports = f"{layout.ports[0]}:{layout.ports[-1]}"
    for callers, callees in selector.links:
        for caller, callee in product(layout.networks(callers), layout.networks(callees)):
            yield f"-A FORWARD -s {caller} -d {callee} -p tcp --dport {ports} -j to-queue"
            yield f"-A FORWARD -s {callee} -d {caller} -p tcp --sport {ports} -j to-queue"
