"""Runs a round's updates through the defences and the aggregator."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from fedwitness.chaincode.records import Task

from ..history import Round
from ..parts import Parts, attributes_of, is_built_in
from ..randomness import generator, seed_libraries
from ..weights import WHOLE, Weights, first_non_finite, flatten, is_finite
from .base import (
    Aggregator,
    CannotRun,
    Defense,
    NoServerData,
    Rule,
    RuleContext,
    Updates,
    Vector,
    blaming_rule,
    has_step,
    require_majority,
    uses_server_data,
)
from .buffers import mean_buffers, median_buffers
from .round_data import Candidate, Outcome, RoundInputs, Stages
from .server_access import ServerAccess
from .server_data import RecordedEvaluator

# The squares of larger values would overflow, and one client could end the run with them.
_LARGEST = 1e100


class Skip(BaseException):
    """The rules leave the model as it is. Not an Exception, so that it passes through an algorithm's own handlers."""


def rule_labels(names: Sequence[str]) -> list[str]:
    """Return a short and unique label for each rule, for the ledger and for column names."""
    plain = [re.sub(r"[^A-Za-z0-9_-]", "-", name.rpartition(":")[2])[:60] for name in names]
    return [name if plain.count(name) == 1 else f"{name}.{n}" for n, name in enumerate(plain)]


class Pipeline:
    """A task's defences and aggregator, with each one's state."""

    def __init__(self, task: Task, aggregator: Aggregator, defenses: Sequence[Defense], secret: str | None) -> None:
        self.task = task
        self.secret = secret
        self.aggregator = aggregator
        *labels, self.aggregator_label = rule_labels([rule.name for rule in (*task.defenses, task.aggregator)])
        self.defenses = dict(zip(labels, defenses, strict=True))
        self.rules: dict[str, Rule] = {**self.defenses, self.aggregator_label: aggregator}
        self.states: dict[str, dict[Any, Any]] = {label: {} for label in self.rules}

    @property
    def parts(self) -> Parts:
        return {f"rule.{label}.state": state for label, state in self.states.items()} | {
            f"rule.{label}.attributes": attributes_of(rule) for label, rule in self.rules.items()
        }

    @property
    def is_robust(self) -> bool:
        return any(rule.robust for rule in self.rules.values())

    def with_step(self, step: str) -> dict[str, Defense]:
        return {label: defense for label, defense in self.defenses.items() if has_step(defense, step)}

    def recorded_outcome(self, closed: Round) -> Outcome:
        """Return whom each rule saw and left out in a closed round, by its closing record alone."""
        outcome = Outcome(excluded=dict(closed.excluded))
        kept = closed.usable if len(closed.usable) >= self.task.min_clients else []
        for label in (*self.with_step("before"), self.aggregator_label):
            if not kept or outcome.excluded.get(kept[0]) == f"precondition:{label}":
                break
            outcome.seen[label] = kept
            kept = [client for client in kept if outcome.excluded.get(client) != f"filtered:{label}"]
        return outcome


class PipelineRun:
    """One round's way through a pipeline. `kept` are the candidates that no rule has left out so far.

    Each is a row of its own, until a defence merges rows. With a `part`, the rules are given only that part of each
    vector.
    """

    def __init__(self, pipeline: Pipeline, inputs: RoundInputs, weights: Vector, part: slice = WHOLE) -> None:
        self._part = part
        self._pipeline = pipeline
        self._task = pipeline.task
        self.inputs = inputs
        self._weights = dict(zip((candidate.node_id for candidate in inputs.candidates), weights, strict=True))
        self.origin = flatten(inputs.base, self._task.model.tensors, part)
        self.origin.flags.writeable = False
        # Only from a model that is ruined already can the way to a finite one be too long for a float.
        self._may_overflow = max(self.origin.max(initial=0), -self.origin.min(initial=0)) > 1e30
        self.kept = self._admitted = list(inputs.candidates)
        #: The candidates behind each row that the next rule gets, by the row's name.
        self.rows = {candidate.node_id: [candidate] for candidate in inputs.candidates}
        self._is_streamed = pipeline.aggregator.is_mean and not pipeline.with_step("before")
        self._has_run = False
        self.outcome = Outcome()

    def update_of(self, candidate: Candidate) -> Vector:
        if candidate.load_update:
            return candidate.load_update().astype(self.origin.dtype)
        update = candidate.vector(self._task.model.tensors, self._part)
        with np.errstate(over="ignore"):
            update -= self.origin
        return np.nan_to_num(update, copy=False) if self._may_overflow else update

    def aggregate(self, scale: Mapping[str, float] | None = None) -> Vector:
        """Return the round's one update. Raises `Skip` if a rule cannot run, or leaves out every update."""
        if self._has_run:
            raise ValueError("aggregate may be called once in a round, since the rules keep state")
        self._has_run = True
        pipeline, origin = self._pipeline, self.origin
        updates = self._updates(scale, bounded=self._task.rules_version > 1 and not self._is_streamed)
        weights = self._weights_of(self.kept)
        for label, defense in pipeline.with_step("before").items():
            with self._step(label, "before") as context:
                updates = defense.before(updates, weights, context)
                count = len(weights if context.merged is None else context.merged)
                updates = checked(updates, (count, *origin.shape), origin.dtype)
            if context.merged is None:
                updates, weights = _without(updates, context.rejected), _without(weights, context.rejected)
            else:
                weights = np.array([weights[group].mean() for group in context.merged])
        self._admitted = self.kept
        with self._step(pipeline.aggregator_label, "aggregate") as context:
            if self._task.rules_version > 1:
                require_majority(pipeline.aggregator, len(weights))
            update = checked(self._call_aggregator(updates, weights, context, scale), origin.shape, np.float64)
        if stages := self.inputs.stages:
            stages.aggregate, stages.weights = update.copy(), self._weights_by_id(self.kept)
        for label, defense in pipeline.with_step("after").items():
            with self._step(label, "after") as context:
                update = checked(defense.after(update, context), origin.shape, np.float64)
        return update

    def buffers(self) -> Weights:
        """Return the next model's buffers. Call it after `aggregate`."""
        if not self._has_run:
            raise ValueError("it must call context.aggregate, or the task's defences and aggregator would not run")
        tensors, base = self._task.model.tensors, self.inputs.base
        frozen = {tensor.name: base[tensor.name] for tensor in tensors if tensor.frozen_sha256}
        stages = self.inputs.stages or Stages()
        if self._is_streamed or self._task.rules_version == 1:
            stages.buffer_weights = self._weights_by_id(self.kept)
            return mean_buffers(tensors, [c.buffers for c in self.kept], self._weights_of(self.kept)) | frozen
        # Not of those that the aggregator kept: it reads no buffer, and Krum may keep the attacker alone.
        trusted: list[Callable[[], Weights]] = [candidate.buffers for candidate in self._admitted]
        stages.buffer_weights = {candidate.node_id: 1.0 for candidate in self._admitted}
        if self._pipeline.aggregator.root_samples:
            trusted, stages.buffer_weights = [lambda: self.root_model], {}
        elif len(trusted) == 2 and self._pipeline.is_robust:
            trusted.append(lambda: base)  # The median of two is their mean, which either decides.
        return median_buffers(tensors, trusted) | frozen

    @cached_property
    def root_model(self) -> Weights:
        """The model that the server trains on its own samples."""
        assert self.inputs.evaluator
        root = self.inputs.evaluator.train(self.inputs.base, self.inputs.global_record)
        # If its training diverged, it vouches for no direction.
        self.outcome.root_model = self.inputs.base if first_non_finite(root) else root
        return self.outcome.root_model

    @cached_property
    def root_update(self) -> Vector:
        return np.asarray(flatten(self.root_model, self._task.model.tensors) - self.origin)

    def _call_aggregator(
        self, updates: Any, weights: Vector, context: RuleContext, scale: Mapping[str, float] | None
    ) -> Any:
        aggregator = self._pipeline.aggregator
        if not self._is_streamed:
            return aggregator(updates, weights, context)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = aggregator(updates, weights, context)
        # Bounded only where the sum overflows, since stored ledgers hold the mean of unbounded updates.
        return mean if is_finite(mean) else aggregator(self._updates(scale, bounded=True), weights, context)

    def _updates(self, scale: Mapping[str, float] | None, *, bounded: bool) -> Any:
        """Return the updates as a matrix or, for the plain mean, one row at a time."""
        origin = self.origin

        def row(candidate: Candidate) -> Vector:
            update = self.update_of(candidate)
            if scale is not None:
                with np.errstate(over="ignore"):
                    update = np.nan_to_num(update * origin.dtype.type(scale[candidate.node_id]))
            if bounded and origin.dtype == np.float64:
                np.clip(update, -_LARGEST, _LARGEST, out=update)
            return update

        if self._is_streamed:
            return map(row, self.kept)
        return np.fromiter(map(row, self.kept), np.dtype((origin.dtype, origin.shape)), len(self.kept))

    def _weights_of(self, candidates: Sequence[Candidate]) -> Vector:
        return np.array([self._weights[candidate.node_id] for candidate in candidates], np.float64)

    def _weights_by_id(self, candidates: Sequence[Candidate]) -> dict[str, float]:
        return {candidate.node_id: self._weights[candidate.node_id] for candidate in candidates}

    @contextmanager
    def _step(self, label: str, step: str) -> Iterator[RuleContext]:
        context = self._context(label, step)
        rule, rows, outcome = self._pipeline.rules[label], list(self.rows.values()), self.outcome
        node_ids = [candidate.node_id for candidate in self.kept]
        with blaming_rule(label, self.inputs.round_id):
            try:
                rule.check(len(rows))
                yield context
                _check_merge(rule, step, context, len(rows))
            except CannotRun as error:
                outcome.excluded |= dict.fromkeys(node_ids, f"precondition:{label}")
                outcome.why_skipped = f"{label} could not run: {error}"
                raise Skip from None
        outcome.has_near_tie |= context.has_near_tie
        if step != "after":
            outcome.seen[label] = node_ids
            rejected = {candidate.node_id for row in context.rejected for candidate in rows[row]}
            outcome.excluded |= {node_id: f"filtered:{label}" for node_id in node_ids if node_id in rejected}
            self.kept = [candidate for candidate in self.kept if candidate.node_id not in rejected]
            self._regroup(rows, context.merged or [[row] for row in range(len(rows)) if row not in context.rejected])
        if not self.kept:
            outcome.why_skipped = f"{label} filtered every update"
            raise Skip

    def _regroup(self, rows: list[list[Candidate]], groups: list[list[int]]) -> None:
        """Make a row of each group. It has its rows' mean weight, which its candidates share."""
        self.rows = {}
        for group in groups:
            members = [candidate for row in group for candidate in rows[row]]
            self.rows["+".join(candidate.node_id for candidate in members)] = members
            for candidate in members:
                self._weights[candidate.node_id] /= len(group)

    def model_of(self, name: str) -> Weights:
        """Return a candidate's model or, for a merged row, the global one with its candidates' mean buffers."""
        if len(members := self.rows.get(name, ())) < 2:
            return {candidate.node_id: candidate for candidate in self.inputs.candidates}[name].load()
        buffers = [candidate.buffers for candidate in members]
        return self.inputs.base | mean_buffers(self._task.model.tensors, buffers, self._weights_of(members))

    def _context(self, label: str, step: str) -> RuleContext:
        task, round_id, purpose = self._task, self.inputs.round_id, f"{label}/{step}"
        rule, secret, recorded = self._pipeline.rules[label], self._pipeline.secret, self.inputs.recorded
        if self._pipeline.aggregator.root_samples:
            _ = self.root_update  # Now, so that its training leaves the rule's global generators alone.
        seed_libraries(generator(task.cohort_rule.seed, round_id, "libraries", purpose))
        has_root = bool(rule.root_samples or self._pipeline.aggregator.root_samples)
        rows = list(self.rows.values())
        records = [row[0].record for row in rows if row[0].record] if len(rows) == len(self.kept) else []
        return RuleContext(
            round_id=round_id,
            node_ids=list(self.rows),
            global_model=self.origin,
            state=self._pipeline.states[label],
            rng=generator(task.cohort_rule.seed, round_id, "rule", purpose),
            secret_rng=generator(secret, round_id, "rule", purpose) if secret else None,
            server_data=ServerAccess(self, task, label, has_root)
            if has_root or uses_server_data(rule)
            else NoServerData(),
            said_rejected=[n for n, row in enumerate(rows) if recorded.get(row[0].node_id) == f"filtered:{label}"],
            samples=[sum(candidate.num_samples for candidate in row) for row in rows],
            tensors=tuple(task.model.tensors),
            records=records if is_built_in(rule) else [record.model_copy(deep=True) for record in records],
            rules_version=task.rules_version,
            task=task,
            is_replay=isinstance(self.inputs.evaluator, RecordedEvaluator),
        )


def checked(result: Any, shape: tuple[int, ...], dtype: Any) -> Vector:
    """Return what a rule gave as an array, or raise ValueError if it has another shape or is not finite."""
    if np.shape(result) != shape:
        raise ValueError(f"it must return an array of the shape {shape}, not {np.shape(result)}")
    array = np.asarray(result, dtype)
    if not all(map(is_finite, np.atleast_2d(array))):
        raise ValueError("it returned NaN or infinity")
    return array


def _check_merge(rule: Rule, step: str, context: RuleContext, count: int) -> None:
    if (groups := context.merged) is None:
        return
    if step != "before" or not has_step(rule, "rows_after"):
        raise ValueError("context.merge is for the `before` of a defence that defines rows_after")
    if not all(groups) or sorted(chain(context.rejected, *groups)) != list(range(count)):
        raise ValueError("context.merge needs each row that is not rejected in exactly one group, and no empty group")


def _without(rows: Updates, rejected: set[int]) -> Updates:
    """Drop these rows in place, since a second matrix might not fit."""
    kept = [row for row in range(len(rows)) if row not in rejected]
    for place, row in enumerate(kept):
        if place != row:
            rows[place] = rows[row]
    return rows[: len(kept)]
