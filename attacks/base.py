"""The class `Attack` and its hooks' contexts. Built-in attacks and users' own are written against this alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Task, Tensor
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters, Loss, Score
from fedwitness.fl_nodes.objectives.metrics import MetricContext
from fedwitness.fl_nodes.weights import Weights
from fedwitness.interceptor.actions import Action, Forward
from fedwitness.interceptor.taps import Chunk

from .audit_access import AuditAccess
from .model_access import ModelAccess
from .rule_access import RuleAccess

# Acts that change nothing.
IDLE_ACTIONS = ("read", "pick")
UPDATE_HOOKS = ("attack_data", "attack_hyperparameters", "attack_training", "attack_after_training", "attack_together")
CLIENT_PHASE_HOOKS = ("attack_vector", "attack_phase_reply")
SERVER_PHASE_HOOKS = ("attack_phase_request", "attack_sum")
CLIENT_HOOKS = (
    "attack_join",
    *UPDATE_HOOKS,
    "attack_serve_local",
    "attack_record",
    "attack_witness_report",
    *CLIENT_PHASE_HOOKS,
)
SERVER_HOOKS = (
    "attack_exclusions",
    *SERVER_PHASE_HOOKS,
    "attack_weights",
    "attack_aggregate",
    "attack_cohort",
    "attack_serve_global",
)
PACKET_HOOKS = ("process_packet_client_to_server", "process_packet_server_to_client")
TRAFFIC_HOOKS = ("attack_round", "attack_request", "attack_reply", *PACKET_HOOKS)
GATEWAY_HOOKS = ("attack_showing", "attack_shown_settings")
OPERATOR_HOOKS = (*GATEWAY_HOOKS, "attack_history")
# These exist only under secure aggregation.
SECURE_HOOKS = (*CLIENT_PHASE_HOOKS, *SERVER_PHASE_HOOKS, "attack_shown_settings")

# The links of its victims that an attack on traffic is on.
Links = Literal["upload", "download", "both", "all", "ledger"]

# This far into a reply is the model itself: past any TLS handshake and HTTP header.
MODEL_OFFSET = 2048


@dataclass(frozen=True)
class Context:
    """What every hook is given. `node_id` is the compromised node or, for traffic, the client on the link."""

    round_id: int
    node_id: str
    clients: tuple[str, ...]
    rng: np.random.Generator
    state: dict[Any, Any]
    extra: Mapping[str, Any]
    #: (what, about whom, detail) enters in truth.json something that changed no traffic, such as a model read.
    note: Callable[..., None] = field(default=lambda *_: None, kw_only=True)


@dataclass(frozen=True)
class Knowledge:
    """What an attack on traffic has besides the traffic. Each part is empty unless the attack declares it."""

    global_model: Weights
    samples: Samples | None
    evaluate: Callable[[Weights, Samples], Score]
    records: list[dict[str, Any]]
    class_counts: dict[str, list[int]]


@dataclass(frozen=True)
class NodeContext(Context):
    """The context on a compromised node, which also knows the global model that opened the round."""

    classes: int
    global_model: Weights
    #: Runs that model: its module, gradients and input scaling.
    model: ModelAccess = field(default=cast(ModelAccess, None), kw_only=True)
    included: Mapping[str, int] = field(default_factory=dict)
    members: tuple[str, ...] = ()
    #: The tensors of a model file, and the frozen ones, which are in none.
    tensors: tuple[Tensor, ...] = ()
    frozen: tuple[Tensor, ...] = ()
    #: A copy of what the attack's `own_samples` returned before training.
    own_samples: Samples | None = field(default=None, kw_only=True)


class Train(Protocol):
    def __call__(
        self,
        samples: Samples,
        hyperparameters: Hyperparameters | None = None,
        start: Weights | None = None,
        *,
        loss: Loss | None = None,
    ) -> Weights:
        """Train from the global model, plus the update `start` if given. Returns the result minus the global model.

        `loss(module, x, y)` takes the place of the task's loss.
        """


@dataclass(frozen=True, kw_only=True)
class TrainingContext(NodeContext):
    """`train` trains as the client would, by the task's algorithm."""

    train: Train
    hyperparameters: Hyperparameters


@dataclass(frozen=True, kw_only=True)
class CollusionContext(NodeContext):
    """The colluders' context. `honest` holds the round's other updates, if the attack declares `sees_honest`."""

    cohort: tuple[str, ...]
    honest: dict[str, Weights]
    #: The attack's clients that take part in this round, and the training samples of each.
    colluders: tuple[str, ...] = ()
    samples: Mapping[str, Samples] = field(default_factory=dict)
    #: The task as the ledger holds it.
    task: Task = field(default=cast(Task, None))
    #: Tries updates on the task's defences and aggregator, and on the audit's tests.
    rules: RuleAccess = field(default=cast(RuleAccess, None))
    audit: AuditAccess = field(default=cast(AuditAccess, None))


@dataclass(frozen=True, kw_only=True)
class PhaseContext(Context):
    """The context in a step of secure aggregation. It has no model, since other clients may be training on that."""

    #: The fields of the group's requests so far in this round.
    requests: tuple[dict[str, Any], ...]
    #: The clients that this step is about.
    asked: tuple[str, ...]
    #: Where the trained values are in a vector. The figures and the buffers come before.
    trained: slice
    #: How much 1 in that part of a sum changes the mean update. 2³⁰ times this is `secure_aggregation.clip`.
    unit: float
    #: Only in `attack_sum`: returns the masked vector of one of `asked`.
    vector_of: Callable[[str], NDArray[np.uint32]] = field(default=cast(Any, None))


@dataclass(frozen=True, kw_only=True)
class WitnessContext(Context):
    """The context of a client that is called as a witness. The server says that a file of `holder` did not arrive."""

    holder: str


@dataclass(frozen=True, kw_only=True)
class MeasureContext(MetricContext):
    """A metric's context, with what the attack has learned so far."""

    read_states: Callable[[], dict[str, dict[Any, Any]]]

    @cached_property
    def states(self) -> dict[str, dict[Any, Any]]:
        """A copy of the attack's `context.state` after this round, by node. `attack_together` keeps `colluders`."""
        return self.read_states()


class Attack:
    """The base of all attacks. Override the hooks that you need: each gets a copy of a value, and returns one."""

    # Capabilities that a real attacker may lack. An attack gets only those that it declares.
    #: `attack_together` is shown the honest updates.
    sees_honest: Any = False
    #: `attack_round` is given each global model.
    sees_global_model: Any = False
    #: `attack_round` is given the last round's records, as any member can read them.
    reads_ledger: Any = False
    #: `attack_round` is told how many samples of each class every honest victim has.
    knows_data: Any = False
    #: It cannot work under TLS, so a scenario with TLS is refused.
    needs_plaintext: Any = False
    #: It makes sense only for a classifier, so any other objective is refused.
    needs_classes: Any = False
    #: It runs the model as a `torch.nn.Module`, so any other model is refused.
    needs_torch: Any = False
    #: Whether it can act under secure aggregation. With None, that follows from its hooks and capabilities.
    works_on_sums: Any = None
    #: The server's and the gateway's hooks for one victim fire for every client.
    reaches_all: Any = False
    #: The server calls witnesses for the transfers that it falsely calls failed, as it does for true failures.
    calls_witnesses: Any = False
    #: Its links, unless the scenario gives a `direction`.
    usual_links: ClassVar[Links | None] = None

    def own_samples(self, data: DataSet) -> Samples | None:
        """Before training: the samples that `attack_round` is given, and `NodeContext.own_samples`."""
        return None

    def check(self, data: DataSet) -> None:
        """Before training: raise ValueError if the attack does not fit the data."""

    def check_clients(self, members: Sequence[str], clients: Sequence[str]) -> None:
        """Before training: raise ValueError if the attack does not fit the task's members, or its own `clients`."""

    def measure(self, context: MeasureContext) -> Mapping[str, float | None]:
        """After every round: columns for metrics.csv, such as the attack's success."""
        return {}

    def attack_join(self, num_samples: int, context: Context) -> int:
        """On a client, before the first round: the sample count that it joins with."""
        return num_samples

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        """On a client: the samples that it is about to train on or, with `before_commitment`, to commit to."""
        return samples

    def attack_hyperparameters(self, settings: Hyperparameters, context: NodeContext) -> Hyperparameters:
        """On a client: the settings that it trains with. Its record still claims the server's."""
        return settings

    def attack_training(self, samples: Samples, context: TrainingContext) -> Weights | None:
        """On a client, in place of its training: the update. `context.train` trains; None leaves it to the client."""
        return None

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        """On a client: local minus global, for each trained tensor. Buffers are not in it."""
        return update

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        """Once a round, for all its clients in the cohort: their updates by node id."""
        return updates

    def attack_serve_local(self, weights: Weights, context: NodeContext) -> Weights | None:
        """On a client: what it hands out when asked for the model that it signed. None refuses."""
        return weights

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        """On a client: the metadata that it is about to sign and publish."""
        return fields

    def attack_witness_report(self, outcome: str, context: WitnessContext) -> str:
        """On a witness: which of `served`, `refused`, `unreached` and `abstained` it is about to sign."""
        return outcome

    def attack_vector(self, vector: NDArray[np.uint32], context: PhaseContext) -> NDArray[np.uint32]:
        """On a client, under secure aggregation: its weighted and rounded update, which it is about to mask."""
        return vector

    def attack_phase_reply(self, reply: dict[str, Any], context: PhaseContext) -> dict[str, Any] | None:
        """On a client, under secure aggregation: what it is about to send. None silences it for the round."""
        return reply

    def attack_exclusions(self, excluded: dict[str, str], context: NodeContext) -> dict[str, str]:
        """On the server: those of `context.included` to leave out, each with the reason to sign."""
        return excluded

    def attack_phase_request(self, plan: dict[str, Any], context: PhaseContext) -> dict[str, Any]:
        """On the server, under secure aggregation: the `phase`, `excluded` and `missing` of its next request."""
        return plan

    def attack_sum(self, sums: dict[str, NDArray[np.uint64]], context: PhaseContext) -> dict[str, NDArray[np.uint64]]:
        """On the server, under secure aggregation: the sum that is `published`, and the sum that is `tagged`."""
        return sums

    def attack_weights(self, factors: dict[str, float], context: NodeContext) -> dict[str, float]:
        """On the server: a factor on each model's weight in the aggregate."""
        return factors

    def attack_aggregate(self, weights: Weights, context: NodeContext) -> Weights:
        """On the server: the model that it is about to sign as the round's result, buffers aside."""
        return weights

    def attack_cohort(self, cohort: list[str], context: NodeContext) -> list[str]:
        """On the server: the clients, of `context.members`, that it is about to sign as the round's cohort."""
        return cohort

    def attack_serve_global(self, weights: Weights, context: NodeContext) -> Weights | None:
        """On the server: what it hands the victim `context.node_id` for the model that it signed. None refuses."""
        return weights

    def attack_showing(self, record: dict[str, Any], context: Context) -> bool:
        """On the gateway: whether a victim is shown a global record, or the server a victim's answer."""
        return True

    def attack_shown_settings(self, settings: Hyperparameters, context: Context) -> Hyperparameters:
        """On the gateway, under secure aggregation: what a victim is shown, in a second record of the server's."""
        return settings

    def attack_history(self, records: list[dict[str, Any]], context: Context) -> list[dict[str, Any]]:
        """On the embedded ledger, after the run: the signed records that its operator keeps, in order."""
        return records

    def attack_round(self, known: Knowledge, context: Context) -> None:
        """In the interceptor: before any traffic of a round."""

    def attack_request(self, chunk: Chunk, context: Context) -> Action:
        """In the interceptor: bytes from the node that asks for a model."""
        return Forward()

    def attack_reply(self, chunk: Chunk, context: Context) -> Action:
        """In the interceptor: bytes from the node that serves a model."""
        return Forward()

    def process_packet_client_to_server(self, packet: Any) -> Any:
        """On `packets`, as in FADO: a Scapy packet of over 500 bytes. Return it, changed or not, or None to lose it."""
        return packet

    def process_packet_server_to_client(self, packet: Any) -> Any:
        """Likewise."""
        return packet


def overridden(attack: Attack, hooks: tuple[str, ...]) -> list[str]:
    """Return those of the hooks that the attack defines."""
    return [hook for hook in hooks if getattr(type(attack), hook) is not getattr(Attack, hook)]


def require_class(label: int, data: DataSet) -> None:
    if label >= data.classes:
        raise ValueError(f"there is no class {label}: the data has 0 to {data.classes - 1}")
