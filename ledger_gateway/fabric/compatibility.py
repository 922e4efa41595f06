"""Checks that a channel's chaincode is this contract, and new enough for this release's records."""

from contextlib import closing, suppress

from ..ledger import LedgerUnavailable
from .calls import FORMAT, INFO, RECORDS_VERSION
from .connection import Connection
from .messages import Proposal
from .peer import PROBE_SECONDS, FabricError, Peer
from .peers import Peers
from .verification.transactions import EndorsedTransaction


class OutdatedChaincode(Exception):
    """A channel runs the contract of an older release, which does not know this release's record fields."""

    def __init__(self, where: str) -> None:
        super().__init__(
            f"the chaincode {where} runs an older release of fedwitness, which would refuse this one's records. "
            "Restart it from this release: `fedwitness network down` and then `fedwitness network up`, "
            "or on a network of your own each organisation's `fedwitness network chaincode`. The ledger is kept."
        )


def require_contract(peers: Peers, connection: Connection) -> None:
    """Check that the channel can endorse this contract. Raises `LedgerUnavailable` or `OutdatedChaincode`."""

    def ledger_info(*arguments: bytes) -> Proposal:
        return Proposal.new(peers.signer, connection.channel, connection.chaincode, [b"ledgerInfo", *arguments])

    def endorsed(proposal: Proposal) -> bytes:
        return bytes(EndorsedTransaction(peers.attempt(lambda peer: peer.endorse(proposal))).action.response.payload)

    if endorsed(ledger_info()) != INFO:
        raise LedgerUnavailable(f"chaincode {connection.chaincode} is not fedwitness's contract in format {FORMAT}")
    # An endorsement involves only some of the peers, and the next may involve others.
    for address in connection.peers:
        with suppress(FabricError), closing(Peer(address, connection, peers.signer)) as peer:
            if _is_outdated(peer.process(ledger_info(b"records"), PROBE_SECONDS).response.payload):
                raise OutdatedChaincode(f"of the peer at {address}")
    try:
        is_outdated = _is_outdated(endorsed(ledger_info(b"records")))
    except LedgerUnavailable as error:
        if not (is_outdated := "ProposalResponsePayloads do not match" in str(error)):
            raise
    if is_outdated:
        raise OutdatedChaincode("of one of the endorsing organisations")


def _is_outdated(answer: bytes) -> bool:
    """Whether an answer to `ledgerInfo records` names an older version. Version 1 answers with `INFO`."""
    return not answer.isdigit() or int(answer) < RECORDS_VERSION
