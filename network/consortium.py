"""The organisations of one experiment, and the nodes that each of them runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from fedwitness.ledger_gateway.identity import Signer, TrustRoots

from .authority import Authority

SERVER = "server"
ORGANISATIONS = 3
_EMBEDDED = [f"org{n + 1}" for n in range(ORGANISATIONS)]


@dataclass(frozen=True)
class Consortium:
    """An experiment's identities. `gateways` has one for each organisation; `homes` gives each node's index in it."""

    roots: TrustRoots
    gateways: list[Signer]
    server: Signer
    clients: dict[str, Signer]
    homes: dict[str, int]

    @property
    def gateway(self) -> Signer:
        return self.gateways[0]


def writer_file(folder: Path) -> Path:
    """Return the path of the key that signs an embedded ledger's blocks."""
    return _key_file(folder, _EMBEDDED[0], "gateway")


def embedded_key_files(folder: Path, client_ids: Sequence[str]) -> list[Path]:
    """List the files that `open_consortium` writes when it is given no authorities."""
    own = [_key_file(folder, name, node_id) for name in _EMBEDDED for node_id in (f"ca.{name}", "gateway")]
    return own + [_key_file(folder, _EMBEDDED[home], node) for node, home in _homes(client_ids, ORGANISATIONS).items()]


def embedded_writer(folder: Path) -> Signer:
    """Load the identity that signs an embedded ledger's blocks, from the `folder` that `open_consortium` filled."""
    return Signer(writer_file(folder))


def open_consortium(folder: Path, client_ids: Sequence[str], authorities: Sequence[Authority] = ()) -> Consortium:
    """Create the nodes' identities in `folder`, or load them if it has some.

    The first organisation runs the server, and the clients are assigned to the others in turn. With no `authorities`,
    three are created.
    """
    is_new = not folder.exists() or not any(folder.iterdir())
    files = {name: _key_file(folder, name, f"ca.{name}") for name in _EMBEDDED}
    authorities = authorities or [Authority.create(n, file) if is_new else Authority(file) for n, file in files.items()]
    homes = _homes(client_ids, len(authorities))

    def enrol(node_id: str, authority: Authority) -> Signer:
        file = _key_file(folder, authority.organisation, node_id)
        return authority.enrol(node_id, file) if is_new else Signer(file)

    return Consortium(
        roots=TrustRoots(authority.certificate for authority in authorities),
        gateways=[enrol("gateway", authority) for authority in authorities],
        server=enrol(SERVER, authorities[0]),
        clients={node_id: enrol(node_id, authorities[homes[node_id]]) for node_id in client_ids},
        homes=homes,
    )


def _homes(client_ids: Sequence[str], organisations: int) -> dict[str, int]:
    return {SERVER: 0} | dict(zip(client_ids, cycle(range(1, organisations) or [0])))


def _key_file(folder: Path, organisation: str, node_id: str) -> Path:
    return folder / organisation / f"{node_id}.pem"
