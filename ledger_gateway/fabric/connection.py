"""All that one organisation needs in order to use a channel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Connection:
    """The first of `peers` is its own. The others stand in while that one is down."""

    peers: tuple[str, ...]
    tls_roots: bytes
    msp: Path
    channel: str
    chaincode: str
    msp_id: str | None = None
    #: For a peer whose address is not in its certificate, a name that is.
    tls_names: Mapping[str, str] = field(default_factory=dict)
