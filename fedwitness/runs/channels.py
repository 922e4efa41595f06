"""Connects to a Fabric channel, given a network's folder or a connection file. Needs the extra `fabric`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from fedwitness.ledger_gateway.fabric.connection import Connection
from fedwitness.ledger_gateway.fabric.msp import BadMsp
from fedwitness.ledger_gateway.fabric.peers import Peers
from fedwitness.ledger_gateway.ledger import LedgerUnavailable
from fedwitness.network.fabric.basics import BadNetwork
from fedwitness.network.fabric.folder import NetworkFolder

from ..errors import BadSetting, InputError, suggestion
from ..settings.section import Section, host_and_port, listed
from ..settings.yaml_text import read_yaml_file

_FIRST_CONTACT_SECONDS = 5.0


_FabricName = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


class _ConnectionFile(Section):
    """The keys of a connection file."""

    peers: Annotated[
        list[Annotated[str, AfterValidator(host_and_port)]],
        BeforeValidator(listed),
        Field(min_length=1, max_length=100),
    ]
    tls_roots: Annotated[list[str], BeforeValidator(listed), Field(min_length=1, max_length=100)]
    msp: str
    channel: _FabricName
    chaincode: _FabricName
    msp_id: _FabricName | None = None
    tls_name: dict[str, str] = {}

    @field_validator("tls_name", mode="before")
    @classmethod
    def _by_peer(cls, given: Any, info: ValidationInfo) -> Any:
        """Read a single name as that of the first peer."""
        if not given or not (peers := info.data.get("peers")):
            return {}
        if not isinstance(given, dict):
            return {peers[0]: given}
        if unknown := [str(address) for address in given if address not in peers]:
            raise ValueError(f"{unknown[0]!r:.80} is not one of the peers. {suggestion(unknown[0], peers)}")
        return given


def connections_of(network: Path) -> list[Connection]:
    """Return a connection for each organisation of a network's folder, or the one in a connection file."""
    try:
        if not network.is_dir():
            return [_read_connection(network)]
        folder = NetworkFolder(network)
    except BadSetting as error:
        raise InputError(f"{network}: {error}") from None
    except BadNetwork as error:
        raise InputError(str(error)) from None
    if not folder.is_up:
        raise InputError(f"the network in {network} is down. Start it with `fedwitness network up --dir {network}`.")
    return [folder.connection(organisation) for organisation in folder.plan.organisations]


@contextmanager
def open_peers(connection: Connection) -> Iterator[Peers]:
    """Connect to the channel's peers. Raises `InputError` within seconds if they cannot be used."""
    try:
        with closing(Peers(connection, _FIRST_CONTACT_SECONDS)) as peers:
            yield peers
    except BadMsp as error:
        raise InputError(str(error)) from None
    except LedgerUnavailable as error:
        raise InputError(f"cannot use channel {connection.channel}: {error}") from None


def _read_connection(path: Path) -> Connection:
    file = _ConnectionFile.check(read_yaml_file(path))
    roots = []
    for name in file.tls_roots:
        root = path.parent / Path(name).expanduser()
        try:
            roots += x509.load_pem_x509_certificates(root.read_bytes())
        except (OSError, ValueError):
            raise BadSetting("tls_roots", f"cannot read {root} as PEM certificates") from None
    return Connection(
        peers=tuple(file.peers),
        tls_roots=b"".join(root.public_bytes(Encoding.PEM) for root in roots),
        msp=path.parent / Path(file.msp).expanduser(),
        tls_names=file.tls_name,
        **file.model_dump(include={"channel", "chaincode", "msp_id"}),
    )
