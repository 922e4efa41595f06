"""The settings with which one organisation connects to a channel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Connection:
    """One organisation's peers and credentials. The first peer is its own; the others serve while that one is down."""

    peers: tuple[str, ...]
    tls_roots: bytes
    msp: Path
    channel: str
    chaincode: str
    msp_id: str | None = None
    #: For a peer whose address is not in its certificate, a name that is.
    tls_names: Mapping[str, str] = field(default_factory=dict)
