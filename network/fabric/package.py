"""Writes the chaincode package, which tells a peer where the chaincode service is, and the service's settings.

The package holds no code: the service runs the contract of the installed release.
"""

import gzip
import hashlib
import io
import json
import re
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedwitness.ledger_gateway.fabric.calls import COLLECTION

from ..authority import Authority, pem_halves, write_secret
from .basics import BadNetwork

LABEL = "fedwitness"
PACKAGE_FILE = "fedwitness.tar.gz"
SERVICE_FILE = "service.json"

_ADDRESS = re.compile(r"([A-Za-z0-9.-]+):(\d{1,5})")


def write_package(folder: Path, address: str) -> str:
    """Write the package and the service's settings into `folder`, and return the package id.

    A new authority issues the certificates of the peer and the service, and its key is then deleted.
    """
    if not (parts := _ADDRESS.fullmatch(address)) or not 0 < int(parts[2]) < 2**16:
        raise BadNetwork(f"{address!r} is not HOST:PORT")
    authority = Authority.create("chaincode", folder / "ca.pem")
    service = authority.enrol("service", folder / "service.pem", host=parts[1])
    peer = authority.enrol("peer", folder / "peer.pem")
    key, certificate = pem_halves(peer)
    connection = {
        "address": address,
        "dial_timeout": "3s",
        "tls_required": True,
        "client_auth_required": True,
        "client_key": key.decode(),
        "client_cert": certificate.decode(),
        "root_cert": authority.pem.decode(),
    }
    code = _archive({"connection.json": json.dumps(connection).encode()})
    package = _archive({"metadata.json": json.dumps({"type": "ccaas", "label": LABEL}).encode(), "code.tar.gz": code})
    write_secret(folder / PACKAGE_FILE, package)
    settings = {
        "format": 1,
        "address": address,
        "package_id": package_id(package),
        "identity": service.path.read_text("ascii"),
        "peers_root": authority.pem.decode(),
    }
    write_secret(folder / SERVICE_FILE, json.dumps(settings, indent=2).encode())
    for path in folder / "ca.pem", service.path, peer.path:
        path.unlink()
    return package_id(package)


def package_id(package: bytes) -> str:
    """Return the id that Fabric gives this package."""
    return f"{LABEL}:{hashlib.sha256(package).hexdigest()}"


def collections_file(msp_ids: Sequence[str]) -> list[dict[str, Any]]:
    """Define the private collection for addresses, as `peer lifecycle chaincode --collections-config` reads it."""
    if not all(re.fullmatch(r"[A-Za-z0-9.-]+", msp_id) for msp_id in msp_ids):
        raise BadNetwork("an MSP id holds only letters, digits, dots and hyphens")
    members = ", ".join(f"'{msp_id}.member'" for msp_id in msp_ids)
    return [
        {
            "name": COLLECTION,
            "policy": f"OR({members})",
            "requiredPeerCount": 0,
            "maxPeerCount": len(msp_ids),
            "blockToLive": 0,
            "memberOnlyRead": True,
            "memberOnlyWrite": True,
        }
    ]


def _archive(files: Mapping[str, bytes]) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return gzip.compress(content.getvalue(), mtime=0)
