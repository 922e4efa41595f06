"""Runs the chaincode service of a package folder: python -m fedwitness.network.fabric.service FOLDER"""

import json
import sys
from pathlib import Path
from typing import Any

from fedwitness.ledger_gateway.fabric.chaincode import invoke
from fedwitness.ledger_gateway.fabric.shim import serve_chaincode

from .basics import BadNetwork
from .package import SERVICE_FILE


def start_service(folder: Path, listen: str | None = None) -> tuple[Any, str]:
    """Start the chaincode service, and return it with its address: by default the one in the package."""
    try:
        settings = json.loads((folder / SERVICE_FILE).read_bytes())
        address, package_id = listen or settings["address"], settings["package_id"]
        identity, root = settings["identity"].encode(), settings["peers_root"].encode()
    except (OSError, ValueError, KeyError, TypeError):
        raise BadNetwork(f"{folder} holds no {SERVICE_FILE} from `fedwitness network package`") from None
    try:
        return serve_chaincode(address, package_id, invoke, identity, root), address
    except RuntimeError:
        raise BadNetwork(f"cannot listen on {address}. Is it taken, or is it another host's?") from None


if __name__ == "__main__":
    start_service(Path(sys.argv[1]))[0].wait_for_termination()
