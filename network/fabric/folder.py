"""A network's folder. Nothing here opens a connection, so it is safe to use before a fork."""

import json
import shutil
import sys
from pathlib import Path

from pydantic import ValidationError

from fedwitness.ledger_gateway.fabric.connection import Connection
from fedwitness.ledger_gateway.fabric.messages import packed

from ..authority import Authority
from . import channel, node_files
from .basics import BadNetwork
from .plan import CHAINCODE, CHANNEL, HOST, ORDERING, PLAN_FILE, Organisation, Plan, new_orderer, new_organisation
from .processes import NodeProcess


class NetworkFolder:
    """Reads and writes a local network's plan, keys and settings."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.genesis = self.path / "genesis.block"
        self.reload()

    def reload(self) -> None:
        try:
            self.plan = Plan.model_validate_json((self.path / PLAN_FILE).read_bytes())
        except (OSError, ValidationError):
            raise BadNetwork(f"{self.path} holds no network. `fedwitness network up` makes one.") from None

    @classmethod
    def create(
        cls,
        path: Path,
        programs: dict[str, str],
        organisations: int,
        orderers: int,
        images: dict[str, str] | None = None,
    ) -> "NetworkFolder":
        """Write a new network's files into an empty folder. It starts no node."""
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BadNetwork(f"{path} holds something that is not a network. Name a new or empty folder.")
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
        plan = Plan(
            programs=programs,
            images=images or {},
            organisations=[new_organisation(f"org{n + 1}") for n in range(organisations)],
            orderers=[new_orderer(f"orderer{n + 1}") for n in range(orderers)],
        )
        node_files.write_ordering(path / ORDERING, plan.orderers)
        groups = {}
        for organisation in plan.organisations:
            node_files.write_organisation(path / organisation.name, organisation)
            root = Authority(path / organisation.name / "ca.pem").pem
            groups[organisation.name] = channel.organisation_group(organisation, root)
        consenters = [(o, (path / ORDERING / o.name / "msp/signcerts/cert.pem").read_bytes()) for o in plan.orderers]
        genesis = channel.genesis_block(groups, consenters, Authority(path / ORDERING / "ca.pem").pem)
        (path / "genesis.block").write_bytes(packed(genesis))
        (path / PLAN_FILE).write_text(plan.model_dump_json(), encoding="utf-8")
        folder = cls(path)
        folder.save()
        return folder

    def require_size(self, organisations: int | None, orderers: int | None) -> None:
        """Raise `BadNetwork` if a number that is given differs from the network's."""
        has = len(self.plan.organisations), len(self.plan.orderers)
        if (organisations or has[0], orderers or has[1]) != has:
            raise BadNetwork(
                f"the network in {self.path} has organisations: {has[0]} and orderers: {has[1]}. "
                "Leave those settings out, or use another folder."
            )

    def add_organisation(self, name: str) -> None:
        organisation = new_organisation(name)
        node_files.write_organisation(self.path / name, organisation)
        self.plan.organisations.append(organisation)
        self.save()

    def save(self) -> None:
        """Write the plan and, for each organisation, a connection file such as a user would write."""
        (self.path / "tls-roots.pem").write_bytes(self.tls_roots)
        for organisation in self.plan.organisations:
            settings = {
                "peers": self.connection(organisation).peers,
                "tls_roots": "../tls-roots.pem",
                "msp": "gateway/msp",
                "msp_id": organisation.name,
                "channel": CHANNEL,
                "chaincode": CHAINCODE,
            }
            lines = (f"{key}: {json.dumps(value)}\n" for key, value in settings.items())
            (self.path / organisation.name / "connection.yaml").write_text("".join(lines), encoding="utf-8")
        draft = self.path / f"{PLAN_FILE}.part"
        draft.write_text(self.plan.model_dump_json(indent=2), encoding="utf-8")
        draft.replace(self.path / PLAN_FILE)

    def authority(self, name: str) -> Authority:
        return Authority(self.path / name / "ca.pem")

    @property
    def tls_roots(self) -> bytes:
        return b"".join(self.authority(organisation.name).pem for organisation in self.plan.organisations)

    def connection(self, organisation: Organisation, identity: str = "gateway") -> Connection:
        """Return an organisation's connection, with its own peer first, signing as `gateway` or `admin`."""
        members = self.plan.organisations
        place = members.index(organisation)
        return Connection(
            peers=tuple(member.peer_address for member in members[place:] + members[:place]),
            tls_roots=self.tls_roots,
            msp=self.path / organisation.name / identity / "msp",
            msp_id=organisation.name,
            channel=CHANNEL,
            chaincode=CHAINCODE,
        )

    @property
    def nodes(self) -> list[NodeProcess]:
        nodes = [self._node(o.name, o.address, self.path / ORDERING / o.name, "orderer") for o in self.plan.orderers]
        for member in self.plan.organisations:
            peer, chaincode = self.path / member.name / "peer", self.path / member.name / "chaincode"
            service = [sys.executable, "-P", "-m", f"{__package__}.service", str(chaincode)]
            nodes += [
                self._node(f"peer.{member.name}", member.peer_address, peer, "peer", "node", "start"),
                NodeProcess(f"chaincode.{member.name}", f"{HOST}:{member.chaincode_port}", chaincode, service),
            ]
        return nodes

    def _node(self, name: str, address: str, folder: Path, program: str, *arguments: str) -> NodeProcess:
        if not self.plan.images:
            return NodeProcess(name, address, folder, [self.plan.programs[program], *arguments])
        try:
            from .containers import NodeContainer
        except ModuleNotFoundError:
            raise BadNetwork(f'the network in {self.path} runs in containers, so it needs the extra "docker"') from None
        return NodeContainer(name, address, folder, [program, *arguments], self.plan.images[program])

    @property
    def is_up(self) -> bool:
        return any(node.pid for node in self.nodes)

    def remove_ledgers(self) -> None:
        for node in self.nodes:
            shutil.rmtree(node.folder / "data", ignore_errors=True)
