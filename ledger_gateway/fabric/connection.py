"""All that one organisation needs in order to use a channel."""

from dataclasses import dataclass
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
    tls_name: str | None = None
