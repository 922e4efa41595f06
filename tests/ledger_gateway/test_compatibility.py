"""A channel whose chaincode is too old for this release's records is named, with no Fabric running."""

from types import SimpleNamespace

import pytest
from fabric_protos.peer import chaincode_pb2, proposal_pb2

from fedwitness.ledger_gateway.fabric import chaincode, compatibility
from fedwitness.ledger_gateway.fabric.calls import RECORDS_VERSION


class OnePeer:
    """Stands in for the peers of a channel. It passes each proposal to the real chaincode."""

    signer = SimpleNamespace(creator=b"creator", sign=lambda _: b"signature")

    def process(self, proposal, *_):
        call = proposal_pb2.ChaincodeProposalPayload.FromString(proposal.public_input).input
        arguments = chaincode_pb2.ChaincodeInvocationSpec.FromString(call).chaincode_spec.input.args
        return SimpleNamespace(response=chaincode.invoke(SimpleNamespace(arguments=list(arguments))))

    endorse = process

    def attempt(self, action):
        return action(self)

    def close(self):
        pass


@pytest.mark.parametrize(
    ("addresses", "named"), [(["peer0:7051"], "the peer at peer0:7051"), ([], "one of the endorsing organisations")]
)
def test_the_chaincode_of_the_first_release_is_outdated(monkeypatch, addresses, named):
    monkeypatch.setattr(compatibility, "Peer", lambda *_: OnePeer())
    monkeypatch.setattr(compatibility, "EndorsedTransaction", lambda answer: SimpleNamespace(action=answer))
    connection = SimpleNamespace(channel="channel", chaincode="fedwitness", peers=addresses)
    for version in RECORDS_VERSION, RECORDS_VERSION + 1:
        monkeypatch.setattr(chaincode, "RECORDS_VERSION", version)
        compatibility.require_contract(OnePeer(), connection)
    monkeypatch.setattr(chaincode, "RECORDS_VERSION", 2)
    with pytest.raises(compatibility.OutdatedChaincode, match=f"{named} runs an older release.*network down"):
        compatibility.require_contract(OnePeer(), connection)
