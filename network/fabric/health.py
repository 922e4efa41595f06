"""Asks each running peer for its last block."""

from contextlib import closing, suppress

from fedwitness.ledger_gateway.fabric.msp import MspSigner
from fedwitness.ledger_gateway.fabric.peer import FabricError, Peer

from .folder import NetworkFolder


def last_blocks(folder: NetworkFolder) -> dict[str, int]:
    """Return the number of the last block of each peer that answers, by its address."""
    running, found = {node.address for node in folder.nodes if node.pid}, {}
    for member in folder.plan.organisations:
        if member.peer_address in running:
            connection = folder.connection(member)
            signer = MspSigner.from_folder(connection.msp, member.name)
            with closing(Peer(member.peer_address, connection, signer)) as peer, suppress(FabricError):
                found[member.peer_address] = peer.last_block()
    return found
