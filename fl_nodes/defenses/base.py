"""What an aggregator and a defence are. Built-in rules and users' own are written against this alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import RULES_VERSION, LocalModel, ModelSpec, Targets, Task, Tensor

from ..data.samples import DataSet, Samples
from ..learning.engine import Score
from ..selection.base import SelectionContext
from .contexts import Body, FetchContext, ObserveContext, ServeContext, TaskSize

# One row for each client: local minus global, over all trained tensors. Buffers are not in it.
Updates = NDArray[Any]
Vector = NDArray[Any]

# Two figures closer than this, relative to their size, may come out in the other order on another CPU.
_NEAR = 1e-6
# The fewest updates of which one attacker's is the minority.
LEAST_MAJORITY = 3


class CannotRun(ValueError):
    """A rule's precondition fails. Before training that is an error; in a round, a recorded skip."""


class RuleFailed(Exception):
    """A rule raised, or returned something that its step does not allow."""


@contextmanager
def blaming_rule(name: str, where: int | str) -> Iterator[None]:
    """Turn whatever a rule raises into a `RuleFailed` that names it, and `where`: the round or the step."""
    try:
        yield
    except RuleFailed:
        raise
    except (Exception, SystemExit) as error:
        place = f"round {where}" if isinstance(where, int) else where
        raise RuleFailed(f"{name} failed in {place}: {type(error).__name__}: {error}") from error


class Models(Protocol):
    """Runs the round's models on any inputs. Only the function that is given to `run_models` has one."""

    def noise(self, count: int, rng: np.random.Generator) -> Iterator[NDArray[Any]]:
        """Yield so many random inputs in batches: tokens, or values that reach the model as uniform from 0 to 1."""

    def logits(self, inputs: NDArray[Any], update: Vector | None = None, client: str | None = None) -> NDArray[Any]:
        """Run the model that `ServerData.evaluate` would score, on inputs as the data set stores them."""


class ServerData(Protocol):
    """Runs models on the server's own samples. Its answers are recorded, and an audit takes them as given."""

    def evaluate(self, update: Vector | None = None, client: str | None = None) -> Score:
        """Score the global model plus `update`. With `client`, it has that client's buffers, such as BatchNorm's."""

    def train(self) -> Vector:
        """Return the server's own update of this round, from training on its `root_samples`."""

    def run_models(self, measure: Callable[[Models], NDArray[Any]]) -> NDArray[np.float64]:
        """Return the finite numbers that `measure` gives. A replay does not call it, so it must change nothing."""


@dataclass(frozen=True)
class NoServerData:
    """The `context.server_data` of a rule that asked for no samples. It is false, and its methods say what to set."""

    def __bool__(self) -> bool:
        return False

    def evaluate(self, update: Vector | None = None, client: str | None = None) -> Score:
        raise ValueError("context.server_data has no samples. Set root_samples on the rule, or define server_samples")

    def train(self) -> Vector:
        raise ValueError("the server trains only for a rule that sets root_samples")

    def run_models(self, measure: Callable[[Models], NDArray[Any]]) -> NDArray[np.float64]:
        raise ValueError("context.server_data.run_models is for a rule that sets runs_models = True")


@dataclass
class RuleContext:
    """All that a rule may read. The audit gives it the same, so a rule must use nothing else."""

    round_id: int
    node_ids: list[str]
    global_model: Vector
    state: dict[Any, Any]
    rng: np.random.Generator
    secret_rng: np.random.Generator | None = None
    #: For a rule that has `root_samples`, `server_samples` or `runs_models`.
    server_data: ServerData = field(default_factory=NoServerData)
    rejected: set[int] = field(default_factory=set)
    has_near_tie: bool = False
    # In an audit: the rows that the server says this rule left out. Only `ranked` and `settled` may read it.
    said_rejected: list[int] = field(default_factory=list)
    samples: Sequence[int] = ()
    tensors: Sequence[Tensor] = ()
    #: What each client signed. Its figures are claims.
    records: Sequence[LocalModel] = ()
    rules_version: int = RULES_VERSION
    #: The task as the ledger holds it.
    task: Task | None = None
    #: The groups that `merge` was given.
    merged: list[list[int]] | None = None
    # Whether the server's answers come from its records. Only `settled` may read it.
    is_replay: bool = False

    @property
    def targets(self) -> Targets:
        return self.task.targets if self.task else "classes"

    @property
    def root_update(self) -> Vector | None:
        """The server's own update, for a rule that has `root_samples`."""
        return self.server_data.train() if self.server_data else None

    def reject(self, rows: Iterable[int] | NDArray[Any]) -> None:
        """Leave these rows out, by number or by mask. The ledger will say that this rule filtered them."""
        chosen = np.asarray(rows if isinstance(rows, np.ndarray) else list(rows))
        self.rejected.update(np.arange(len(self.node_ids))[chosen].tolist() if chosen.size else ())

    def merge(self, groups: Iterable[Iterable[int]]) -> None:
        """In `before`: declare that it returns one row for each of these groups of rows. It needs `rows_after`.

        Each row that is not rejected must be in one group. A later rule that rejects a group rejects all its clients.
        """
        self.merged = [[int(row) for row in group] for group in groups]

    def decides_between(self, one: Any, other: Any, noise: Any = 0.0) -> None:
        """Declare a comparison that the result jumps at, so that the audit does not accuse over rounding.

        `noise` bounds what rounding can add to their difference, beyond a millionth of their size.
        """
        near = _NEAR * np.maximum(np.abs(one), np.abs(other)) + noise
        self.has_near_tie |= bool(np.any(np.abs(one - other) <= near))

    def ranked(self, scores: Vector, noise: Vector) -> Vector:
        """Return the scores, of which the lowest win, with each near tie going the way that the server recorded.

        `noise` bounds what rounding can add to a score of 0. An audit can then check all but the tie itself.
        """
        leaning = scores.copy()
        leaning[self.said_rejected] += (_NEAR * scores + noise)[self.said_rejected]
        return leaning

    def settled(self, costs: Vector, limits: Vector) -> NDArray[np.bool_]:
        """Return which rows' costs are above their limits, with each near tie going the way that the server recorded.

        For limits that the server's own data sets. With `decides_between`, it could make a near tie to hide any cheat.
        """
        is_near = self.is_replay & (np.abs(costs - limits) < _NEAR * np.abs(costs))
        return np.where(is_near, np.isin(np.arange(len(costs)), self.said_rejected), costs > limits)


class Rule:
    """What aggregators and defences share."""

    #: Whether it may reject updates, so that its true and false positive rates are reported.
    filters: Any = False
    #: Whether a built-in rule uses `context.state`. An audit assumes that any other may.
    remembers: ClassVar[bool] = False
    #: Whether it is meant to withstand attackers. By default, no client's claimed sample count then sets a weight.
    robust: ClassVar[bool] = False
    #: Whether a group's mean is of no use to it, so that it cannot run under secure aggregation.
    needs_single_updates: ClassVar[bool] = False
    #: Whether it keeps a history for each of `context.node_ids`, so that it cannot follow a defence that merges rows.
    tracks_clients: ClassVar[bool] = False
    #: How many training samples the server keeps from the clients, for `context.server_data`.
    root_samples: int = 0
    #: Whether it calls `context.server_data.run_models`, which needs a PyTorch or Keras model and no samples.
    runs_models: ClassVar[bool] = False

    def server_samples(self, data: DataSet) -> Samples | None:
        """Before training: choose what `context.server_data` scores on, in place of the `root_samples`."""
        return None

    def check_task(self, size: TaskSize) -> None:
        """Before training: raise `CannotRun` if it could do nothing in a task of this size."""

    def check_model(self, model: ModelSpec, targets: Targets) -> None:
        """Before training: raise `CannotRun` if it cannot work on this model, or on this kind of label."""

    def check(self, clients: int) -> None:
        """Raise `CannotRun` if it cannot work on this many updates."""


class Aggregator(Rule):
    """Turns the round's updates into one."""

    #: Whether it is the plain weighted mean. With no defence before it, it is then given one update at a time.
    is_mean: ClassVar[bool] = False
    #: Whether `weights` changes its result.
    uses_weights: ClassVar[bool] = True
    #: Whether one attacker decides its result unless there are `LEAST_MAJORITY` updates.
    needs_majority: ClassVar[bool] = False
    #: Whether it can move a value beyond those of all the models. One that would overflow is then held at the limit.
    overshoots: ClassVar[bool] = False

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        raise NotImplementedError


class Defense(Rule):
    """The base of all defences. Override the steps that you need. One that gets an array may change it in place."""

    #: Whether it draws on `context.secret_rng`, which an auditor can replay only with the server's secret.
    needs_secret: bool = False

    def on_client(self, update: Vector, rng: np.random.Generator) -> Vector:
        """On each client, after training: return the update to send. `rng` is its secret. No audit replays this."""
        return update

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        """On the server: return every row for the next rule. `context.reject` leaves some out.

        After `context.merge`, return one row for each group instead.
        """
        return updates

    def rows_after(self, clients: int) -> int:
        """For a defence that merges rows: return how many it makes of this many, to check the next rules by."""
        return clients

    def after(self, update: Vector, context: RuleContext) -> Vector:
        """On the server: return what takes the place of the aggregator's result."""
        return update

    def on_round_closed(self, context: ObserveContext) -> None:
        """On the server, after each round: learn what `favoured_clients` needs. No audit replays this."""

    def favoured_clients(self, clients: Sequence[str], state: dict[Any, Any]) -> Iterable[str]:
        """On the server: from the state of `on_round_closed`, name clients for `draw_cohort`, and for the ledger."""
        return ()

    def draw_cohort(self, clients: list[str], size: int, context: SelectionContext) -> Iterable[str]:
        """On the server: draw the round's cohort, in place of the task's selector."""
        raise NotImplementedError

    def on_fetch_failed(self, context: FetchContext) -> str | None:
        """On the server, when a client's file did not arrive: get it another way. Returns who brought it, or None."""
        return None

    def on_peer_request(self, path: str, context: ServeContext) -> Body | None:
        """On each client: answer a `download` that a member made of it. None refuses."""
        return None


STEPS = (
    "on_client",
    "before",
    "after",
    "on_round_closed",
    "favoured_clients",
    "draw_cohort",
    "on_fetch_failed",
    "on_peer_request",
)


def has_step(rule: Rule, step: str) -> bool:
    """Whether the rule overrides this method."""
    base = getattr(Defense, step)
    return getattr(type(rule), step, base) is not base


def uses_server_data(rule: Rule) -> bool:
    return bool(rule.root_samples) or rule.runs_models or has_step(rule, "server_samples")


def is_plain_mean(aggregator: Aggregator, defenses: Sequence[Defense]) -> bool:
    """Whether the server's result is the weighted mean of the updates as they were sent."""
    return aggregator.is_mean and not any(has_step(d, step) for d in defenses for step in ("before", "after"))


def require_majority(aggregator: Aggregator, clients: int) -> None:
    """Raise `CannotRun` if one update would decide. Not in `check`, since version 1 of the rules ran on any number."""
    if aggregator.needs_majority:
        require(clients >= LEAST_MAJORITY, f"at least {LEAST_MAJORITY} updates to outvote one", clients)


def require(is_met: bool, need: str, clients: int) -> None:
    if not is_met:
        raise CannotRun(f"it needs {need}, and there are {clients}")
