"""A scenario's keys, with their defaults and limits."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, StrictInt, WrapSerializer

from fedwitness.attacks.base import Links
from fedwitness.chaincode.records import (
    MAX_GROUPS,
    MAX_MEMBERS,
    MAX_NUMBER,
    MAX_ROUNDS,
    MAX_SAMPLES,
    MAX_SUMMED,
    MAX_WITNESSES,
)
from fedwitness.fl_nodes.learning.engine import Optimizer
from fedwitness.fl_nodes.randomness import generator
from fedwitness.network.fabric.basics import MAX_ORDERERS, MAX_ORGANISATIONS

from ..settings.groups import Group, PlugIn
from ..settings.section import as_switch, listed
from ..settings.tracking import Tracking
from .client_names import checked_names

MAX_WORKERS = 256

Round = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
ClientCount = Annotated[int, Field(ge=1, le=MAX_MEMBERS)]
SampleCount = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(gt=0, le=1e6)]
FilePath = Annotated[str, Field(min_length=1, max_length=4096)]
Rate = Annotated[float, Field(gt=0, le=1e12)]


ClientNames = Annotated[list[str], BeforeValidator(listed), Field(min_length=1)]


def _some_clients(value: Any) -> list[str] | int | float:
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and names and all(isinstance(name, str) for name in names):
        return names
    if (type(value) is int and value >= 0) or (type(value) is float and 0 <= value <= 1):
        return value
    raise ValueError(f"give names such as [client-0], a count such as 2, or a fraction such as 0.2, not {value!r:.60}")


SomeClients = Annotated[list[str] | int | float, PlainValidator(_some_clients)]


class AttackEntry(PlugIn):
    """One entry of `attacks`."""

    clients: SomeClients = ["all"]
    from_round: Round = 1
    to_round: Round | None = None
    direction: Links | None = None
    # Left out unless it is set, so that a run of an earlier release has the same digests.
    before_commitment: bool = Field(default=False, exclude_if=lambda is_set: not is_set)


class Data(PlugIn):
    """The section `data`."""

    name: str = "mnist-sample"
    path: FilePath | Annotated[list[FilePath], Field(min_length=1, max_length=MAX_MEMBERS)] | None = None
    partition: PlugIn = PlugIn(name="iid")
    samples_per_client: SampleCount | None = None
    # Left out unless it is set, so that a run of an earlier release has the same digests.
    test_samples: Annotated[StrictInt, Field(ge=0, le=MAX_SAMPLES)] | None = Field(
        default=None, exclude_if=lambda count: count is None
    )
    standardise: bool = True
    downloader: FilePath | None = None
    shaper: FilePath | None = None


class DeclineRule(Group):
    """One entry of `clients.decline`."""

    clients: ClientNames = ["all"]
    rounds: Annotated[list[Annotated[StrictInt, Field(ge=1)]], BeforeValidator(listed)] | None = None
    above_accuracy: Share | None = None

    def applies(self, round_id: int, accuracy: float | None) -> bool:
        in_round = self.rounds is None or round_id in self.rounds
        return in_round and (self.above_accuracy is None or (accuracy or 0) > self.above_accuracy)


class Clients(Group):
    """The section `clients`."""

    count: ClientCount = 2
    # Left out unless it is set, so that a run of an earlier release has the same digests.
    names: Annotated[list[str], BeforeValidator(checked_names), Field(max_length=MAX_MEMBERS)] | None = Field(
        default=None, exclude_if=lambda names: names is None
    )
    per_round: ClientCount | None = None
    epochs: Annotated[int, Field(ge=1, le=10_000)] = 1
    batch_size: SampleCount = 32
    learning_rate: Rate = 0.05
    optimizer: Optimizer = "sgd"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    decline: list[DeclineRule] = Field(default_factory=list, max_length=1000)
    weight_decay: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    steps: Annotated[int, Field(ge=1, le=10**9)] | None = None
    schedule: PlugIn = PlugIn(name="constant")
    augment: Annotated[list[PlugIn], BeforeValidator(listed)] = Field(default_factory=list, max_length=16)
    availability: Annotated[float, Field(gt=0, le=1)] = 1.0


class Server(Group):
    """The section `server`."""

    aggregator: PlugIn = PlugIn(name="fedavg")
    selector: PlugIn = PlugIn(name="uniform")
    weighting: Literal["auto", "samples", "equal"] = "auto"
    learning_rate: Rate = 1.0
    min_clients: ClientCount = 1
    min_samples: SampleCount = 1
    round_timeout: Seconds = 600.0
    fetch_timeout: Seconds = 10.0
    evaluate_every: Round = 1
    optimizer: PlugIn = PlugIn(name="sgd")
    witnesses: Annotated[int, Field(ge=0, le=MAX_WITNESSES)] = 3


class Link(Group):
    """One entry of `network.links`: in Mbit/s, in seconds one way, and as a share of the packets."""

    clients: SomeClients = ["all"]
    bandwidth: Annotated[float, Field(ge=0.2, le=1e6)] | None = None
    latency: Annotated[float, Field(ge=0, le=5)] = 0.0
    loss: Annotated[float, Field(ge=0, le=0.5)] = 0.0


class Network(Group):
    """The section `network`."""

    tls: bool = True
    interceptor: Literal["relay", "packets"] = "relay"
    pcap: bool = False
    links: list[Link] = Field(default_factory=list, max_length=1000)


class Ledger(Group):
    """The section `ledger`."""

    name: Literal["embedded", "fabric"] = "embedded"
    network: FilePath | None = None
    organisations: Annotated[int, Field(ge=1, le=MAX_ORGANISATIONS)] | None = None
    orderers: Annotated[int, Field(ge=1, le=MAX_ORDERERS)] | None = None
    programs: FilePath | None = None


class Anchor(Group):
    """The section `anchor`."""

    every: Round | None = None
    rpc: str | None = None
    keystore: FilePath | None = None


class SecureAggregation(Group):
    """The section `secure_aggregation`."""

    key_synonyms = dict.fromkeys(("floor", "threshold"), "min_clients")

    groups: Annotated[int, Field(ge=1, le=MAX_GROUPS)] = 1
    min_clients: Annotated[int, Field(ge=2, le=MAX_SUMMED)] = 2
    clip: Annotated[float, Field(ge=2**-20, le=2**20)] | None = None
    max_norm: Annotated[float, Field(gt=0, le=MAX_NUMBER)] | None = None
    max_attempts: Annotated[int, Field(ge=1, le=100)] = 3


class Flower(Group):
    """The section `flower`."""

    app: FilePath
    config: dict[str, Any] = Field(default_factory=dict)
    #: What the ServerApp asked for, by the scenario's dotted keys. Loading fills it in.
    taken: dict[str, Any] = Field(default_factory=dict)


def _on_or_off(value: Any) -> Any:
    if isinstance(value, dict | SecureAggregation):
        return value
    if (is_on := as_switch(value)) is None:
        raise ValueError(f"write true, false, or settings such as {{groups: 3}}, not {value!r:.60}")
    return {} if is_on else None


#: True stands for the defaults. False is read as None, and written back as false.
Secure = Annotated[
    SecureAggregation | None,
    BeforeValidator(_on_or_off),
    WrapSerializer(lambda value, dump: dump(value) if value else False),
]


def _rounds_kept(value: Any) -> Any:
    if value == "all" or (type(value) is int and 1 <= value <= MAX_ROUNDS):
        return value
    raise ValueError(f"give `all`, or the number of rounds whose models are kept, from 1; not {value!r:.60}")


def cores() -> int:
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(available or 1, MAX_WORKERS)


_LATER_KEYS = {
    "": ("algorithm", "objective", "stop_at", "start_from", "secure_aggregation"),
    "clients": ("weight_decay", "steps", "schedule", "augment", "availability"),
    "server": ("optimizer", "witnesses"),
}


def _is_default(entry: PlugIn, default: PlugIn) -> bool:
    return entry.name == default.name and entry.parameters in ({}, {"metric": "accuracy"})


class Scenario(Group):
    """A whole scenario."""

    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    rounds: Round = 5
    stop_at_accuracy: Share | None = None
    data: Data = Field(default_factory=Data)
    model: PlugIn = PlugIn(name="mlp")
    clients: Clients = Field(default_factory=Clients)
    server: Server = Field(default_factory=Server)
    defenses: list[PlugIn] = Field(default_factory=list, max_length=32)
    attacks: list[AttackEntry] = Field(default_factory=list, max_length=1000)
    metrics: list[PlugIn] = Field(default_factory=list, max_length=100)
    ledger: Ledger = Field(default_factory=Ledger)
    anchor: Anchor | None = None
    network: Network = Field(default_factory=Network)
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = Field(default_factory=cores)
    device: Literal["cpu", "cuda"] = "cpu"
    keep_models: Annotated[Literal["all"] | int, PlainValidator(_rounds_kept)] = "all"
    report: bool = True
    extra: dict[Any, Any] = Field(default_factory=dict)
    algorithm: PlugIn = PlugIn(name="fedavg")
    objective: PlugIn = PlugIn(name="classification")
    stop_at: Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)] | None = None
    start_from: FilePath | None = None
    secure_aggregation: Secure = None
    tracking: Tracking | None = Field(default=None, exclude_if=lambda tracking: tracking is None)
    flower: Flower | None = Field(default=None, exclude_if=lambda flower: flower is None)

    def for_digest(self, **options: Any) -> dict[str, Any]:
        """Dump it without the later keys that have their defaults, so that it has the digests of earlier releases."""
        values = self.model_dump(**options)
        values.pop("tracking", None)  # It changes no result.
        for section, keys in _LATER_KEYS.items():
            group, dumped = (getattr(self, section), values.get(section, {})) if section else (self, values)
            for key in keys:
                value, default = (
                    getattr(group, key),
                    type(group).model_fields[key].get_default(call_default_factory=True),
                )
                if value == default or (isinstance(value, PlugIn) and _is_default(value, default)):
                    dumped.pop(key, None)
        return values

    @property
    def client_ids(self) -> list[str]:
        """The clients in the order of their shares of the data. That need not be the order of `in_node_order`."""
        return list(self.clients.names or (f"client-{number}" for number in range(self.clients.count)))

    @property
    def cohort_size(self) -> int:
        return self.clients.per_round or self.clients.count

    @property
    def rules(self) -> list[PlugIn]:
        server = self.server
        return [
            server.aggregator,
            server.selector,
            *self.defenses,
            self.algorithm,
            server.optimizer,
            self.clients.schedule,
        ]

    def named_clients(self, clients: list[str] | int | float) -> list[str]:
        """Resolve `clients`. A number takes the first of one seeded order, so attacks that combine share clients."""
        if isinstance(clients, list):
            return self.client_ids if clients == ["all"] else list(dict.fromkeys(clients))
        count = clients if isinstance(clients, int) else int(clients * self.clients.count + 0.5)
        order = generator(self.seed, 0, "server", "compromised").permutation(self.clients.count)
        ids = self.client_ids
        return [ids[number] for number in sorted(order[:count])]
