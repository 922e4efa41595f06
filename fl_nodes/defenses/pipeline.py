"""From a round's local models to the next global one. The server and the audit both run this."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedwitness.chaincode.records import LocalModel, Task

from ..randomness import generator, seed_libraries
from ..weights import Weights, first_non_finite, flatten, unflatten
from .averages import FedAvg
from .base import Aggregator, CannotRun, Defense, Rule, RuleContext, Updates, Vector, has_step, require_majority
from .buffers import mean_buffers, median_buffers

# The squares of larger values would overflow, and one client could end the run with them.
_LARGEST = 1e100


class RuleFailed(Exception):
    """A rule raised, or gave something that is no model."""


@dataclass(frozen=True)
class Candidate:
    node_id: str
    num_samples: int
    load: Callable[[], Weights]
    emphasis: float = 1.0  # Only a server that cheats gives another.
    record: LocalModel | None = None

    @classmethod
    def of(cls, record: LocalModel, load: Callable[[], Weights], emphasis: float = 1.0) -> "Candidate":
        return cls(record.node_id, record.num_samples, load, emphasis, record)


@dataclass
class Outcome:
    """Without `weights`, the model stays as it was. `seen` says which clients each rule was given."""

    weights: Weights | None = None
    excluded: dict[str, str] = field(default_factory=dict)
    seen: dict[str, list[str]] = field(default_factory=dict)
    why_skipped: str = ""
    has_near_tie: bool = False


def rule_labels(names: Sequence[str]) -> list[str]:
    """Short and unique, for the ledger and for column names."""
    plain = [re.sub(r"[^A-Za-z0-9_-]", "-", name.rpartition(":")[2])[:60] for name in names]
    return [name if plain.count(name) == 1 else f"{name}.{n}" for n, name in enumerate(plain)]


class Pipeline:
    """It keeps each rule's state from round to round."""

    def __init__(self, task: Task, aggregator: Aggregator, defenses: Sequence[Defense], secret: str | None) -> None:
        self._task = task
        self._secret = secret
        self.aggregator = aggregator
        *labels, self._aggregator_label = rule_labels([rule.name for rule in (*task.defenses, task.aggregator)])
        self._defenses = dict(zip(labels, defenses, strict=True))
        self.rules: dict[str, Rule] = {**self._defenses, self._aggregator_label: aggregator}
        self._states: dict[str, dict[Any, Any]] = {label: {} for label in self.rules}

    @property
    def has_state(self) -> bool:
        return any(rule.remembers for rule in self.rules.values())

    @property
    def remembered(self) -> list[dict[Any, Any]]:
        return [*self._states.values(), *map(vars, self.rules.values())]

    def run(
        self,
        round_id: int,
        base: Weights,
        candidates: Sequence[Candidate],
        root: Weights | None = None,
        said: Mapping[str, str] | None = None,
    ) -> Outcome:
        """`candidates` are in node order. `root` is the server's own model, if the aggregator asks for one.

        `said` are the exclusions that the server recorded, which settle ties in an audit.
        """
        tensors, outcome = self._task.model.tensors, Outcome()
        origin = flatten(base, tensors)
        origin.flags.writeable = False
        turn = _Turn(self, round_id, origin, None if root is None else flatten(root, tensors) - origin, outcome)
        turn.kept, turn.said = list(candidates), said or {}
        weights = self._weights(candidates)
        updates: Any = (flatten(candidate.load(), tensors) - origin for candidate in candidates)
        first = {label: defense for label, defense in self._defenses.items() if has_step(defense, "before")}
        is_plain_mean = not first and type(self.aggregator) is FedAvg
        if not is_plain_mean:
            updates = np.fromiter(updates, np.dtype((origin.dtype, origin.shape)), len(candidates))
            if self._task.rules_version > 1 and origin.dtype == np.float64:
                np.clip(updates, -_LARGEST, _LARGEST, out=updates)
        try:
            for label, defense in first.items():
                with turn.step(label, "before") as context:
                    updates = _checked(defense.before(updates, weights, context), updates.shape, origin.dtype)
                updates, weights = _without(updates, context.rejected), _without(weights, context.rejected)
            admitted = turn.kept
            with turn.step(self._aggregator_label, "aggregate") as context:
                if self._task.rules_version > 1:
                    require_majority(self.aggregator, len(weights))
                update = _checked(self.aggregator(updates, weights, context), origin.shape, np.float64)
            for label, defense in self._defenses.items():
                if has_step(defense, "after"):
                    with turn.step(label, "after") as context:
                        update = _checked(defense.after(update, context), origin.shape, np.float64)
        except _Skip:
            return outcome
        if is_plain_mean or self._task.rules_version == 1:
            buffers = mean_buffers(tensors, [candidate.load for candidate in turn.kept], self._weights(turn.kept))
        else:
            # Not of those that the aggregator kept: it reads no buffer, and Krum may keep the attacker alone.
            trusted = [lambda: root] if root else [candidate.load for candidate in admitted]
            if len(trusted) == 2 and any(rule.robust for rule in self.rules.values()):
                trusted.append(lambda: base)  # The median of two is their mean, which either decides.
            buffers = median_buffers(tensors, trusted)
        frozen = {tensor.name: base[tensor.name] for tensor in tensors if tensor.frozen_sha256}
        outcome.weights = self._next_model(round_id, origin, update, buffers | frozen)
        return outcome

    def context(self, label: str, step: str, turn: "_Turn") -> RuleContext:
        seed, purpose = self._task.cohort_rule.seed, f"{label}/{step}"
        seed_libraries(generator(seed, turn.round_id, "libraries", purpose))
        return RuleContext(
            round_id=turn.round_id,
            node_ids=[candidate.node_id for candidate in turn.kept],
            global_model=turn.origin,
            state=self._states[label],
            rng=generator(seed, turn.round_id, "rule", purpose),
            secret_rng=generator(self._secret, turn.round_id, "rule", purpose) if self._secret else None,
            root_update=turn.root_update,
            said_rejected=[n for n, c in enumerate(turn.kept) if turn.said.get(c.node_id) == f"filtered:{label}"],
            samples=[candidate.num_samples for candidate in turn.kept],
            tensors=tuple(self._task.model.tensors),
            records=[candidate.record.model_copy(deep=True) for candidate in turn.kept if candidate.record],
            rules_version=self._task.rules_version,
        )

    def _weights(self, candidates: Sequence[Candidate]) -> Vector:
        by_samples = self._task.weighting == "samples"
        return np.array([c.emphasis * (c.num_samples if by_samples else 1) for c in candidates], np.float64)

    def _next_model(self, round_id: int, origin: Vector, update: Vector, buffers: Weights) -> Weights:
        with np.errstate(over="ignore"):
            model = unflatten(origin + self._task.server_learning_rate * update, self._task.model.tensors) | buffers
        if name := first_non_finite(model):
            raise RuleFailed(f"round {round_id}: the server's step overflows {name!r}; lower its learning rate")
        return model


class _Skip(Exception):
    pass


@dataclass
class _Turn:
    """One round's way through the rules."""

    pipeline: Pipeline
    round_id: int
    origin: Vector
    root_update: Vector | None
    outcome: Outcome
    kept: list[Candidate] = field(default_factory=list)
    said: Mapping[str, str] = field(default_factory=dict)

    @contextmanager
    def step(self, label: str, step: str) -> Iterator[RuleContext]:
        context = self.pipeline.context(label, step, self)
        node_ids, outcome = list(context.node_ids), self.outcome
        try:
            self.pipeline.rules[label].check(len(node_ids))
            yield context
        except CannotRun as error:
            outcome.excluded |= dict.fromkeys(node_ids, f"precondition:{label}")
            outcome.why_skipped = f"{label} could not run: {error}"
            raise _Skip from None
        except (Exception, SystemExit) as error:
            raise RuleFailed(f"{label} failed in round {self.round_id}: {type(error).__name__}: {error}") from error
        outcome.has_near_tie |= context.has_near_tie
        if step != "after":
            outcome.seen[label] = node_ids
            outcome.excluded |= {node_ids[row]: f"filtered:{label}" for row in sorted(context.rejected)}
            self.kept = [candidate for row, candidate in enumerate(self.kept) if row not in context.rejected]
        if not self.kept:
            outcome.why_skipped = f"{label} filtered every update"
            raise _Skip


def _checked(result: Any, shape: tuple[int, ...], dtype: Any) -> Vector:
    if np.shape(result) != shape:
        raise ValueError(f"it must return an array of the shape {shape}, not {np.shape(result)}")
    array = np.asarray(result, dtype)
    if not all(np.isfinite(row).all() for row in np.atleast_2d(array)):
        raise ValueError("it returned NaN or infinity")
    return array


def _without(rows: Updates, rejected: set[int]) -> Updates:
    """In place, since a second matrix might not fit."""
    kept = [row for row in range(len(rows)) if row not in rejected]
    for place, row in enumerate(kept):
        if place != row:
            rows[place] = rows[row]
    return rows[: len(kept)]
