"""Sets up a channel and its chaincode. Each step checks the state first, so all of it can be run again."""

import http.client
import secrets
import ssl
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import TypeVar

from fabric_protos.common import common_pb2, configtx_pb2
from fabric_protos.orderer import ab_pb2_grpc
from fabric_protos.peer import collection_pb2, policy_pb2, query_pb2
from fabric_protos.peer.lifecycle import lifecycle_pb2

from fedwitness.ledger_gateway.fabric.calls import COLLECTION
from fedwitness.ledger_gateway.fabric.compatibility import OutdatedChaincode, require_contract
from fedwitness.ledger_gateway.fabric.messages import Message, Proposal, packed
from fedwitness.ledger_gateway.fabric.msp import MspSigner
from fedwitness.ledger_gateway.fabric.peer import CALL_SECONDS, FabricError, Peer, open_channel, translate_grpc_errors
from fedwitness.ledger_gateway.fabric.peers import Peers
from fedwitness.ledger_gateway.ledger import LedgerUnavailable

from . import channel
from .basics import BadNetwork, NetworkError
from .folder import NetworkFolder
from .package import PACKAGE_FILE, package_id
from .plan import CHAINCODE, CHANNEL, HOST, ORDERING, Orderer, Organisation

Item = TypeVar("Item")
Result = TypeVar("Result")

STEP_SECONDS = 60.0


def bring_up(folder: NetworkFolder, group: int | None = None) -> None:
    """Start what is not running, and do whatever the channel still lacks of the plan."""
    for node in folder.nodes:
        node.start(group)
    with closing(Administration(folder)) as administration:
        administration.run()


class Administration:
    """Acts as every organisation's administrator, on a network whose nodes are running."""

    def __init__(self, folder: NetworkFolder) -> None:
        self._folder = folder
        self._members = folder.plan.organisations
        self.peers: dict[str, Peer] = {}
        for member in self._members:
            connection = folder.connection(member, "admin")
            signer = MspSigner.from_folder(connection.msp, member.name)
            self.peers[member.name] = Peer(member.peer_address, connection, signer)
        self._first_peer = self.peers[self._members[0].name]
        self._has_failed = False

    def run(self) -> None:
        """Join the nodes to the channel, admit new organisations, and install, approve and commit the chaincode."""
        self._each("joining the orderers", self._join_orderer, self._folder.plan.orderers)
        self._each("joining the peers", self._join_peer, self._members)
        for member in self._members:
            self._each(f"admitting {member.name}", self._admit, [member])
        newest = max(self._each("reading the ledgers", Peer.last_block, self.peers.values()))
        self._each("catching up", lambda peer: _require_block(peer, newest), self.peers.values())
        self._each("installing the chaincode", self._install, self._members)
        ((sequence, collections),) = self._each("reading the definition", self._committed, [self._first_peer])
        if collections != self._collections():
            definition = self._definition(sequence + 1)
            self._each("approving the chaincode", lambda member: self._approve(member, definition), self._members)
            self._each("committing the chaincode", self._commit, [definition])
        self._each("waiting for endorsements", self._try_contract, self._members)

    def close(self) -> None:
        self._has_failed = True
        for peer in self.peers.values():
            peer.close()

    def broadcast(self, envelope: Message) -> None:
        """Send a transaction straight to one of the orderers."""
        address = secrets.choice(self._folder.plan.orderers).address
        with open_channel(address, self._folder.authority(ORDERING).pem) as connection, translate_grpc_errors(address):
            reply = next(ab_pb2_grpc.AtomicBroadcastStub(connection).Broadcast(iter([envelope]), timeout=CALL_SECONDS))
        if reply.status != common_pb2.SUCCESS:
            raise FabricError(f"{address}: {reply.info}")

    def _each(self, doing: str, step: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Run `step` on the items in parallel, and retry: nodes may still be starting, or Raft electing a leader."""

        def retry(item: Item) -> Result:
            deadline = time.monotonic() + STEP_SECONDS
            while True:
                try:
                    return step(item)
                except (FabricError, LedgerUnavailable, OSError, http.client.HTTPException) as error:
                    for node in self._folder.nodes:
                        if not node.pid:
                            raise NetworkError(f"{node.name} stopped: {node.last_error()} (see {node.log})") from None
                    if self._has_failed or time.monotonic() > deadline:
                        raise NetworkError(f"{doing} failed: {error}") from None
                time.sleep(0.05)

        pool = ThreadPoolExecutor(len(self._members))
        try:
            return list(pool.map(retry, items))
        finally:
            pool.shutdown(wait=False)  # Ctrl-C must not wait for the others.

    def _join_orderer(self, orderer: Orderer) -> None:
        msp = self._folder.path / ORDERING / "admin" / "msp"
        context = ssl.create_default_context(cafile=msp / "tlscacerts" / "ca.pem")
        context.load_cert_chain(msp / "signcerts" / "cert.pem", msp / "keystore" / "key.pem")
        boundary = secrets.token_hex(16)
        part = f'--{boundary}\r\nContent-Disposition: form-data; name="config-block"; filename="block"\r\n\r\n'
        body = part.encode() + self._folder.genesis.read_bytes() + f"\r\n--{boundary}--\r\n".encode()
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        with closing(
            http.client.HTTPSConnection(HOST, orderer.admin_port, timeout=CALL_SECONDS, context=context)
        ) as connection:
            connection.request("POST", "/participation/v1/channels", body, headers)
            response = connection.getresponse()
            # It answers 405 if it has the channel already.
            if response.status not in (http.client.CREATED, http.client.METHOD_NOT_ALLOWED):
                raise FabricError(f"{orderer.name}: {response.read(600)!r}")

    def _join_peer(self, member: Organisation) -> None:
        peer = self.peers[member.name]
        if not query_pb2.ChannelQueryResponse.FromString(_ask(peer, "", "cscc", b"GetChannels")).channels:
            _ask(peer, "", "cscc", b"JoinChain", self._folder.genesis.read_bytes())

    def _admit(self, member: Organisation) -> None:
        answer = _ask(self._first_peer, CHANNEL, "cscc", b"GetChannelConfig", CHANNEL.encode())
        config = configtx_pb2.Config.FromString(answer)
        present = config.channel_group.groups["Application"].groups
        if member.name not in present:
            group = channel.organisation_group(member, self._folder.authority(member.name).pem)
            self.broadcast(channel.admission(config, member.name, group, [self.peers[n].signer for n in present]))
            raise FabricError("the change to the channel is not committed yet")

    def _package(self, member: Organisation) -> bytes:
        return (self._folder.path / member.name / "chaincode" / PACKAGE_FILE).read_bytes()

    def _install(self, member: Organisation) -> None:
        peer = self.peers[member.name]
        answer = _ask(peer, "", "_lifecycle", b"QueryInstalledChaincodes", b"")
        installed = lifecycle_pb2.QueryInstalledChaincodesResult.FromString(answer).installed_chaincodes
        if package_id(self._package(member)) not in [one.package_id for one in installed]:
            request = lifecycle_pb2.InstallChaincodeArgs(chaincode_install_package=self._package(member))
            _ask(peer, "", "_lifecycle", b"InstallChaincode", packed(request))

    def _committed(self, peer: Peer) -> tuple[int, Message]:
        answer = _ask(peer, CHANNEL, "_lifecycle", b"QueryChaincodeDefinitions", b"")
        definitions = lifecycle_pb2.QueryChaincodeDefinitionsResult.FromString(answer).chaincode_definitions
        return next(((d.sequence, d.collections) for d in definitions if d.name == CHAINCODE), (0, None))

    def _collections(self) -> Message:
        addresses = {
            "name": COLLECTION,
            "member_orgs_policy": {"signature_policy": channel.signed_by_any([(n, "MEMBER") for n in self.peers])},
            "maximum_peer_count": len(self.peers),
            "member_only_read": True,
            "member_only_write": True,
        }
        return collection_pb2.CollectionConfigPackage(config=[{"static_collection_config": addresses}])

    def _definition(self, sequence: int) -> dict[str, Message]:
        majority = policy_pb2.ApplicationPolicy(channel_config_policy_reference="/Channel/Application/Endorsement")
        return {
            "sequence": sequence,
            "name": CHAINCODE,
            "version": "1",
            "endorsement_plugin": "escc",
            "validation_plugin": "vscc",
            "validation_parameter": packed(majority),
            "collections": self._collections(),
        }

    def _approve(self, member: Organisation, definition: dict[str, Message]) -> None:
        peer, question = self.peers[member.name], packed(lifecycle_pb2.CheckCommitReadinessArgs(**definition))
        answer = _ask(peer, CHANNEL, "_lifecycle", b"CheckCommitReadiness", question)
        if not lifecycle_pb2.CheckCommitReadinessResult.FromString(answer).approvals[member.name]:
            source = {"local_package": {"package_id": package_id(self._package(member))}}
            request = lifecycle_pb2.ApproveChaincodeDefinitionForMyOrgArgs(source=source, **definition)
            self._transact([peer], b"ApproveChaincodeDefinitionForMyOrg", request)

    def _commit(self, definition: dict[str, Message]) -> None:
        if self._committed(self._first_peer)[0] < definition["sequence"]:
            request = lifecycle_pb2.CommitChaincodeDefinitionArgs(**definition)
            self._transact(list(self.peers.values()), b"CommitChaincodeDefinition", request)

    def _transact(self, endorsers: list[Peer], function: bytes, request: Message) -> None:
        """Commit a lifecycle transaction. It asks each endorser itself: the peers may not have found each other yet."""
        signer = endorsers[0].signer
        proposal = Proposal.new(signer, CHANNEL, "_lifecycle", [function, packed(request)])
        self.broadcast(proposal.transaction(signer, [peer.process(proposal) for peer in endorsers]))
        for peer in self.peers.values():
            if (code := peer.commit_status(proposal.tx_id)[0]) != "VALID":
                raise FabricError(f"Fabric marked {function.decode()} {code}")

    def _try_contract(self, member: Organisation) -> None:
        connection = replace(self._folder.connection(member), peers=(member.peer_address,))
        with closing(Peers(connection, retry_seconds=0)) as peers:
            try:
                require_contract(peers, connection)
            except OutdatedChaincode as error:
                raise BadNetwork(str(error)) from None


def _ask(peer: Peer, channel_name: str, chaincode: str, *arguments: bytes) -> bytes:
    return bytes(peer.process(Proposal.new(peer.signer, channel_name, chaincode, arguments)).response.payload)


def _require_block(peer: Peer, number: int) -> None:
    if peer.last_block() < number:
        raise FabricError(f"{peer.address} does not have block {number} yet")
