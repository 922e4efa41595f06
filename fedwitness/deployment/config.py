"""The config file of each role."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field

from fedwitness.chaincode.records import Name, Task
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting, InputError
from ..runs.folder import PathLike, RunFolder
from ..scenarios.file_parameters import with_anchored_files
from ..scenarios.overrides import anchored
from ..scenarios.resolving import resolve
from ..scenarios.schema import (
    AttackEntry,
    ClientCount,
    FilePath,
    Ledger,
    SampleCount,
    Scenario,
    Seconds,
    Secure,
    SecureAggregation,
)
from ..scenarios.training_checks import check_deployed_training
from ..settings.groups import Group
from ..settings.section import host_and_port, listed
from ..settings.yaml_text import read_yaml_file

Address = Annotated[str, Field(max_length=256), AfterValidator(host_and_port)]


def _fingerprint(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{4}(-[0-9a-f]{4}){7}", fingerprint := text.strip().lower()):
        raise ValueError(
            f"give a fingerprint as `silo request` prints it, eight groups of four characters, not {text!r:.60}"
        )
    return fingerprint


def _some_peers(value: Any) -> Any:
    if not value:
        raise ValueError("list the other silos' fingerprints, or remove this key to accept every member")
    return listed(value)


Fingerprint = Annotated[str, AfterValidator(_fingerprint)]


class RoleConfig(Group):
    """What every role's config has. Keys that are typed `Any` are a scenario's, and mean the same."""

    role: ClassVar[str]

    name: Name
    address: Address
    listen: Address | None = None
    health: Address = "127.0.0.1:0"
    folder: FilePath
    _file: Path = Path()

    @classmethod
    def read(cls, file: PathLike) -> Self:
        """Read a config file. Call it under `blaming`."""
        path = Path(file).expanduser().absolute()
        values = anchored(read_yaml_file(path) or {}, path.parent)
        if not isinstance(values, dict):
            raise BadSetting("", "expected `key: value` pairs")
        name = values.get("name", cls.model_fields["name"].default)
        config = cls.check({"folder": name if isinstance(name, str) else "."} | values)
        if config.address.endswith(":0") or config.address.startswith(("0.0.0.0:", "[::]:")):
            raise BadSetting("address", "this is where the others reach it. To listen on all addresses, use `listen`.")
        if (config.name.lower() == SERVER) != (cls.role == SERVER) or (cls.role == SERVER and config.name != SERVER):
            raise BadSetting("name", f"the task's server is named {SERVER}, and no other role is")
        places = {
            key: getattr(config, key) for key in ("folder", "mailbox", "held_out_file") if getattr(config, key, None)
        }
        config._file = path
        return config.model_copy(
            update={key: os.path.normpath(path.parent / os.path.expanduser(place)) for key, place in places.items()}
        )

    @property
    def home(self) -> RunFolder:
        return RunFolder(Path(self.folder))

    @property
    def own_state(self) -> Path:
        """The folder of this role alone, since roles on one host may share `home`."""
        return self.home.private / "roles" / self.name

    def make_home(self) -> None:
        home = self.home
        is_ours = self.own_state.parent.exists()
        if not is_ours and home.path.exists() and any(path != home.private for path in home.path.iterdir()):
            raise BadSetting("folder", f"{home.path} holds something else. Name a new or empty folder.")
        home.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.own_state.mkdir(parents=True, exist_ok=True)
        if not (ignored := home.private / ".gitignore").exists():
            ignored.write_text("*\n", "ascii")

    def _given(self) -> dict[str, Any]:
        of_scenario = (key for key, field in type(self).model_fields.items() if field.annotation is Any)
        given = {key: getattr(self, key) for key in of_scenario if key in self.model_fields_set}
        return dict(with_anchored_files(given, {"": self._file.parent}))


class Applicant(RoleConfig):
    """A role that the task's owner must admit."""

    mailbox: FilePath = "."
    owner: Fingerprint | None = None


class GatewayConfig(Applicant):
    """The config of `serve gateway`."""

    role = "gateway"

    name: Name = "gateway"
    ledger: Ledger = Field(default_factory=Ledger)


class NodeConfig(RoleConfig):
    """What the configs of a server and a client share."""

    gateway: Address
    interceptor: Address | None = None
    stay: bool = False
    seed: Any = None
    data: Any
    model: Any = None
    defenses: Any = None
    device: Any = None
    algorithm: Any = None
    objective: Any = None

    def read_again(self) -> Self:
        """Return the config as its file has it now, for the next task. What a running role has opened must stay."""
        today = self.read(self._file)
        for key in (*RoleConfig.model_fields, "gateway", "interceptor"):
            if getattr(today, key) != getattr(self, key):
                raise BadSetting(key, "this has changed while the role ran. Start the role again.")
        return today


class Share(Group):
    """Which part of a common data set a client takes, in a demo."""

    number: Annotated[int, Field(ge=0)]
    of: ClientCount


class ClientConfig(NodeConfig, Applicant):
    """The config of `serve client`."""

    role = "client"

    share: Share | None = None
    held_out_file: FilePath | None = None
    compare_alone: bool = True
    fetch_timeout: Seconds = 10.0
    audit: bool = True
    secure_aggregation: Secure = SecureAggregation()
    peers: Annotated[list[Fingerprint] | None, BeforeValidator(_some_peers)] = None
    units_checked: Annotated[list[str], BeforeValidator(listed)] = Field(default_factory=list)
    witness_for: Annotated[dict[Name, Address], Field(max_length=10_000)] = Field(default_factory=dict)

    @property
    def floor(self) -> int:
        """The fewest clients that it agrees to be summed among, or 0 if it also accepts a plain task."""
        return self.secure_aggregation.min_clients if self.secure_aggregation else 0

    def scenario(self) -> Scenario:
        if self.secure_aggregation and (keys := self.secure_aggregation.model_fields_set - {"min_clients"}):
            raise BadSetting(f"secure_aggregation.{min(keys)}", "only the server sets this. A client has min_clients.")
        if self.peers and not self.secure_aggregation:
            raise BadSetting(
                "peers", "these are the silos that it shares a secure sum with, and it has turned that off"
            )
        if self.peers and len(set(self.peers)) + 1 < self.floor:
            raise BadSetting(
                "peers", f"a sum needs {self.floor} clients, so list at least {self.floor - 1} other silos"
            )
        if self.share and self.share.number >= self.share.of:
            raise BadSetting("share.number", f"the shares of {self.share.of} are numbered 0 to {self.share.of - 1}")
        if not self.share and isinstance(self.data, dict) and "partition" in self.data:
            raise BadSetting("data.partition", "a client trains on all its data. To take a part, add `share`.")
        return resolve(self._given() | {"clients": {"count": self.share.of if self.share else 1}})


class ServerConfig(NodeConfig):
    """The config of `serve server`."""

    role = SERVER

    name: Name = SERVER
    max_samples: SampleCount = 1_000_000
    rounds: Any = None
    stop_at_accuracy: Any = None
    stop_at: Any = None
    start_from: Any = None
    clients: Any = None
    server: Any = None
    metrics: Any = None
    keep_models: Any = None
    tracking: Any = None
    secure_aggregation: Any = None

    def scenario(self, begun: Task | None = None) -> Scenario:
        """Return the task's scenario. Secure aggregation is on by default, unless the task has `begun` without it."""
        for section, key in (
            ("clients", "decline"),
            ("clients", "availability"),
            ("data", "partition"),
            ("data", "samples_per_client"),
        ):
            if isinstance(given := getattr(self, section), dict) and key in given:
                raise BadSetting(f"{section}.{key}", "each silo decides this for itself. Remove this key.")
        default = {"secure_aggregation": not begun or bool(begun.secure)}
        check_deployed_training(scenario := resolve(default | self._given()))
        return scenario

    @property
    def samples_everyone(self) -> bool:
        return not (self.clients or {}).get("per_round")


class InterceptorConfig(RoleConfig):
    """The config of `serve interceptor`."""

    role = "interceptor"

    name: Name = "interceptor"
    nodes: Annotated[dict[Name, Address], Field(min_length=2, max_length=10_000)]
    attacks: list[AttackEntry] = Field(default_factory=list, max_length=1000)

    @classmethod
    def read(cls, file: PathLike) -> Self:
        config = super().read(file)
        given = [attack.model_dump(exclude_unset=True) for attack in config.attacks]
        attacks = with_anchored_files(given, {"": config._file.parent}, "attacks")
        return config.model_copy(update={"attacks": list(map(AttackEntry.check, attacks))})


CONFIGS: dict[str, type[RoleConfig]] = {
    config.role: config for config in (GatewayConfig, ServerConfig, ClientConfig, InterceptorConfig)
}


@contextmanager
def blaming(file: PathLike) -> Iterator[None]:
    try:
        yield
    except BadSetting as error:
        raise InputError(f"{os.fspath(file)}: {error}") from None
