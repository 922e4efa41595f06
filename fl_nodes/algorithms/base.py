"""What an algorithm is. Built-in algorithms and users' own are written against this alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from fedwitness.chaincode.records import GlobalModel, Tensor

from ..defenses.base import Vector
from ..learning.engine import Correction, Hyperparameters
from ..weights import Weights


@dataclass(frozen=True)
class Setup:
    """What a task combines its algorithm with."""

    hyperparameters: Hyperparameters
    #: Whether the server takes the plain mean of the updates: `fedavg`, with no defence before or after it.
    is_plain_mean: bool
    #: Whether a client's weight is its sample count.
    weighs_samples: bool
    #: The names of the task's defences.
    defenses: Sequence[str] = ()


class LocalTraining(Protocol):
    def __call__(
        self, *, correction: Correction | None = None, hyperparameters: Hyperparameters | None = None
    ) -> Weights:
        """Train on the client's samples, from the global model. Returns the update: the result minus that model."""


@dataclass(frozen=True)
class ClientContext:
    """What an algorithm knows on a client, in one round. `global_model` holds the trained tensors, without buffers."""

    node_id: str
    round_id: int
    global_model: Weights
    #: What `broadcast` returned for this round.
    payload: Weights
    #: Lasts from round to round, for this client alone. A round whose update the server did not use leaves no trace.
    state: dict[Any, Any]
    hyperparameters: Hyperparameters
    num_samples: int
    rng: np.random.Generator


class Aggregate(Protocol):
    def __call__(self, scale: Mapping[str, float] | None = None) -> Vector:
        """Run the defences and the aggregator, once. Each update is first multiplied by its client's `scale`."""


@dataclass(frozen=True)
class ServerContext:
    """All that an algorithm may read on the server. The audit gives it the same, so it must use nothing else."""

    round_id: int
    #: The clients whose models are usable, in node order, with the sample count that each claims and its weight.
    node_ids: list[str]
    samples: list[int]
    weights: Vector
    #: All the clients of the task.
    members: Sequence[str]
    global_record: GlobalModel
    global_model: Vector
    #: Whether a rule is meant to withstand attackers. If so, no single claim may set the size of the step.
    is_robust: bool
    tensors: Sequence[Tensor]
    state: dict[Any, Any]
    rng: np.random.Generator
    aggregate: Aggregate
    #: Yields (client, its update as it sent it), one at a time. After `aggregate`, only for those that were included.
    updates: Callable[[], Iterator[tuple[str, Vector]]]
    #: Likewise, (client, what its `reply` returned).
    payloads: Callable[[], Iterator[tuple[str, Weights]]]

    @property
    def hyperparameters(self) -> Hyperparameters:
        """What the round asked of the clients."""
        return Hyperparameters.read(self.global_record.hyperparameters)


@dataclass(frozen=True)
class BroadcastContext:
    """What an algorithm knows as a round opens. `tensors` are the trained ones, in the order of an update."""

    round_id: int
    members: Sequence[str]
    tensors: Sequence[Tensor]
    state: dict[Any, Any]


class Algorithm:
    """What the clients and the server compute in a round. As it stands, this is FedAvg.

    In a round, the steps run in the order in which they stand here.
    """

    #: Whether `client_step` passes a `Correction`, which not every learner can apply.
    corrects_gradients: ClassVar[bool] = False
    #: Whether it relies on the number of steps that `hyperparameters` give, which an own learner need not heed.
    counts_steps: ClassVar[bool] = False
    #: Whether it uses `context.state`, on a client or on the server. Assumed of any that is not built in.
    remembers: ClassVar[bool] = False
    #: Whether all clients weigh the same, unless `server.weighting` says otherwise.
    weighs_equally: ClassVar[bool] = False

    def check(self, setup: Setup) -> None:
        """Before training: raise `CannotRun` if it cannot work with this."""

    def server_payload(self, trained: Sequence[Tensor]) -> Sequence[Tensor]:
        """Declare the tensors that `broadcast` returns. `trained` are the model's."""
        return ()

    def client_payload(self, trained: Sequence[Tensor]) -> Sequence[Tensor]:
        """Declare the tensors that `reply` returns."""
        return ()

    def broadcast(self, context: BroadcastContext) -> Weights:
        """On the server: return what goes to the cohort beside the model."""
        return {}

    def client_step(self, train: LocalTraining, context: ClientContext) -> Weights:
        """On a client: train, and return the update. An attack may call this often, so leave `state` to `reply`."""
        return train()

    def reply(self, update: Weights, context: ClientContext) -> Weights:
        """On a client, with the update that it is about to send: keep state, and return what goes beside it."""
        return {}

    def server_step(self, context: ServerContext) -> Vector:
        """On the server: return the round's update, which the server's optimiser then applies."""
        return context.aggregate()

    def own_update(
        self, update: Vector, payload: Weights, state: dict[Any, Any], settings: Hyperparameters, samples: int
    ) -> Vector:
        """For `trace`: return what a client's own data gave to its update, without what `broadcast` added to it.

        It is called for each update that the server used, in order. `state` lasts from round to round, for that client.
        """
        return update
