"""What an aggregator and a defence are. Built-in rules and users' own are written against this alone."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import RULES_VERSION, LocalModel, Tensor

# One row for each client: local minus global, over all trained tensors. Buffers are not in it.
Updates = NDArray[Any]
Vector = NDArray[Any]

# Two figures closer than this, relative to their size, may come out in the other order on another CPU.
_NEAR = 1e-6
# The fewest updates of which one attacker's is the minority.
LEAST_MAJORITY = 3


class CannotRun(ValueError):
    """A rule's precondition fails. Before training that is an error; in a round, a recorded skip."""


@dataclass
class RuleContext:
    """All that a rule may read. The audit gives it the same, so a rule must use nothing else."""

    round_id: int
    node_ids: list[str]
    global_model: Vector
    state: dict[Any, Any]
    rng: np.random.Generator
    secret_rng: np.random.Generator | None = None
    root_update: Vector | None = None
    rejected: set[int] = field(default_factory=set)
    has_near_tie: bool = False
    # In an audit: the rows that the server says this rule left out. Only `ranked` may read it.
    said_rejected: list[int] = field(default_factory=list)
    samples: Sequence[int] = ()
    tensors: Sequence[Tensor] = ()
    #: What each client signed. Its figures are claims.
    records: Sequence[LocalModel] = ()
    rules_version: int = RULES_VERSION

    def reject(self, rows: Iterable[int] | NDArray[Any]) -> None:
        """Leave these rows out, by number or by mask. The ledger will say that this rule filtered them."""
        chosen = np.asarray(rows if isinstance(rows, np.ndarray) else list(rows))
        self.rejected.update(np.arange(len(self.node_ids))[chosen].tolist() if chosen.size else ())

    def decides_between(self, one: Any, other: Any) -> None:
        """Declare a comparison that the result jumps at, so that the audit does not accuse over rounding."""
        self.has_near_tie |= bool(np.any(np.abs(one - other) <= _NEAR * np.maximum(np.abs(one), np.abs(other))))

    def ranked(self, scores: Vector, noise: Vector) -> Vector:
        """Scores of which the lowest win, with each near tie going the way that the server recorded.

        `noise` bounds what rounding can add to a score of 0. An audit can then check all but the tie itself.
        """
        leaning = scores.copy()
        leaning[self.said_rejected] += (_NEAR * scores + noise)[self.said_rejected]
        return leaning


class Rule:
    #: Whether it may reject updates, so that its true and false positive rates are reported.
    filters: Any = False
    #: Whether a built-in rule uses `context.state`. An audit assumes that any other may.
    remembers: ClassVar[bool] = False
    #: Whether it is meant to withstand attackers. By default, no client's claimed sample count then sets a weight.
    robust: ClassVar[bool] = False

    def check(self, clients: int) -> None:
        """Raise `CannotRun` if it cannot work on this many updates."""


class Aggregator(Rule):
    """Turns the round's updates into one."""

    #: How many training samples the server keeps, to give the rule `context.root_update`.
    root_samples: int = 0
    #: Whether `weights` changes its result.
    uses_weights: ClassVar[bool] = True
    #: Whether one attacker decides its result unless there are `LEAST_MAJORITY` updates.
    needs_majority: ClassVar[bool] = False

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        raise NotImplementedError


class Defense(Rule):
    """Override the steps that you need. Each may change its array in place, and returns the one to use."""

    #: Whether it draws on `context.secret_rng`, which an auditor can replay only with the server's secret.
    needs_secret: bool = False

    def on_client(self, update: Vector, rng: np.random.Generator) -> Vector:
        """On each client, after training. `rng` is that client's secret. No audit replays this."""
        return update

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        """On the server, before the aggregator. It keeps every row; `context.reject` leaves some out."""
        return updates

    def after(self, update: Vector, context: RuleContext) -> Vector:
        """On the server, with the aggregator's result."""
        return update


def has_step(defense: Defense, step: str) -> bool:
    return getattr(type(defense), step) is not getattr(Defense, step)


def require_majority(aggregator: Aggregator, clients: int) -> None:
    """Apart from `check`, since version 1 of the rules ran on any number."""
    if aggregator.needs_majority:
        require(clients >= LEAST_MAJORITY, f"at least {LEAST_MAJORITY} updates to outvote one", clients)


def require(is_met: bool, need: str, clients: int) -> None:
    if not is_met:
        raise CannotRun(f"it needs {need}, and there are {clients}")
