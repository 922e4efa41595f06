"""The organisations of one experiment, and the nodes that each of them runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from fedwitness.ledger_gateway.identity import Signer, TrustRoots

from .authority import Authority

SERVER = "server"
ORGANISATIONS = 3


@dataclass(frozen=True)
class Consortium:
    """`gateways` has one identity for each organisation, and `homes` gives each node's place in it."""

    roots: TrustRoots
    gateways: list[Signer]
    server: Signer
    clients: dict[str, Signer]
    homes: dict[str, int]

    @property
    def gateway(self) -> Signer:
        return self.gateways[0]


def embedded_writer(folder: Path) -> Signer:
    """The identity that signs an embedded ledger's blocks, from the `folder` that `found_consortium` filled."""
    return Signer(folder / "org1" / "gateway.pem")


def found_consortium(folder: Path, client_ids: Sequence[str], authorities: Sequence[Authority] = ()) -> Consortium:
    """The first organisation runs the server, and the clients are dealt out over the others.

    With no `authorities`, three are founded. The nodes' keys go into `folder` or, if that exists, come from it.
    """
    is_new = not folder.exists() or not any(folder.iterdir())
    files = {name: folder / name / f"ca.{name}.pem" for name in (f"org{n + 1}" for n in range(ORGANISATIONS))}
    authorities = authorities or [Authority.found(n, file) if is_new else Authority(file) for n, file in files.items()]
    homes = {SERVER: 0} | dict(zip(client_ids, cycle(range(1, len(authorities)) or [0])))

    def enrol(node_id: str, authority: Authority) -> Signer:
        file = folder / authority.organisation / f"{node_id}.pem"
        return authority.enrol(node_id, file) if is_new else Signer(file)

    return Consortium(
        roots=TrustRoots(authority.certificate for authority in authorities),
        gateways=[enrol("gateway", authority) for authority in authorities],
        server=enrol(SERVER, authorities[0]),
        clients={node_id: enrol(node_id, authorities[homes[node_id]]) for node_id in client_ids},
        homes=homes,
    )
