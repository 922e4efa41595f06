"""The organisations of one experiment, and the nodes that each of them runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from fedwitness.ledger_gateway.identity import Signer, TrustRoots

from .authority import Authority

SERVER = "server"
GATEWAY = "gateway"


@dataclass(frozen=True)
class Consortium:
    roots: TrustRoots
    gateway: Signer
    server: Signer
    clients: dict[str, Signer]


def found_consortium(folder: Path, client_ids: Sequence[str], organisations: int = 3) -> Consortium:
    """The first organisation runs the server and the gateway. The clients are dealt out over the others."""
    host, *silos = (Authority(f"org{n}", folder / f"org{n}") for n in range(1, organisations + 1))
    return Consortium(
        roots=TrustRoots(authority.certificate for authority in (host, *silos)),
        gateway=host.enrol(GATEWAY),
        server=host.enrol(SERVER),
        clients={node_id: silo.enrol(node_id) for node_id, silo in zip(client_ids, cycle(silos))},
    )
