"""Replays a run's rounds through the server's own `Strategy`, and divides each step among the round's updates."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.defenses.base import RuleFailed, Vector
from fedwitness.fl_nodes.defenses.geometry import norm
from fedwitness.fl_nodes.defenses.round_data import Candidate, RoundInputs, Stages
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.parts import has_state
from fedwitness.fl_nodes.round_rules import payload_tensors
from fedwitness.fl_nodes.strategy import Strategy
from fedwitness.fl_nodes.weights import Weights, flatten, is_float, vector_size

from ...auditing.replays import Replays
from ...auditing.rule_files import NotSupplied
from ...auditing.supplied import Supplied
from ...errors import FedwitnessError, InputError
from ...runs.models import global_record
from ...runs.timeline import Timeline
from .corrections import Corrected, Corrections, OwnUpdate
from .mixing import Mix, find_mix

# A signed model may differ from the replayed one by this share of the step, for another CPU's rounding.
_ROUNDING = 0.01
# A round's updates are kept in memory up to this size. Larger ones are read again when they are needed.
_KEPT_BYTES = 2**28


@dataclass(frozen=True)
class Step:
    """How a round's updates moved the trained tensors. Its large arrays are in files.

    The aggregate is `mix` of the updates of `nodes`, plus `carried` times the aggregate before. The optimiser adds it
    to a running sum, and the model moves by `gain` times that sum.
    """

    nodes: list[str]
    mix: Mix
    carried: float
    gain: float | Path
    result: Path | None
    buffer_weights: Mapping[str, float]
    #: If the algorithm corrects the clients' training: the updates without that, which take their place.
    corrected: Corrected | None

    def gains(self) -> Vector:
        return np.asarray(np.load(self.gain) if isinstance(self.gain, Path) else self.gain)


class History:
    """A run's closed rounds, replayed. `scratch` is an empty folder, which keeps memory from growing with the rounds.

    A *state* is a model as one vector: its trained values, and then those of its buffers that are real numbers.
    """

    def __init__(self, timeline: Timeline, supplied: Supplied, scratch: Path) -> None:
        self._timeline, self._scratch, task = timeline, scratch, timeline.task
        try:
            self._strategy = Strategy(task, Replays(task, supplied).aggregation_rules())
        except NotSupplied as error:
            raise InputError(f"trace follows the task's rules, but {error}") from None
        tensors, algorithm = task.model.tensors, self._strategy.rules.algorithm
        self._buffers = [t for t in tensors if t.buffer and is_float(t.dtype) and not t.frozen_sha256]
        #: The tensors of a state, in its order.
        self.tensors: list[Tensor] = [*(tensor for tensor in tensors if not tensor.buffer), *self._buffers]
        self.rounds = timeline.closed
        self.trained_size = vector_size(tensors)
        self.decay: float | None = getattr(self._strategy.rules.optimizer, "decay", None)
        #: The rounds whose signed model is not the one that the rules give.
        self.departures: list[int] = []
        #: Each round's step. A round that left the model as it was has none.
        self.steps: dict[int, Step] = {}
        has_own_updates = not task.secure and type(algorithm).own_update is not Algorithm.own_update
        #: Whether the server sends the clients something that may carry one's influence into another's update.
        self.passes_influence_on = bool(payload_tensors(task, "global")) and not has_own_updates
        self._corrections = Corrections(self._strategy, self._store) if has_own_updates else None
        self._last_aggregate: Vector | None = None
        self._running_sum: Vector = np.zeros(())
        for closed in timeline.rounds[: self.rounds]:
            self._replay(closed)

    def model(self, round_id: int) -> Weights:
        """Return the global model that a round made, or the first one for 0."""
        record = global_record(self._timeline, round_id)
        return self._timeline.load(record.sha256, record.node_id)

    def state(self, model: Weights) -> Vector:
        return _joined(model, self.tensors)

    def parts(self, round_id: int) -> Iterator[tuple[str, Vector, Vector]]:
        """Yield each node that a round used, with its part of the aggregate and of the buffers' change."""
        step, inputs = self.steps[round_id], self._inputs(self._timeline.round(round_id))
        mix = replace(step.mix, result=np.load(step.result)) if step.result else step.mix
        updates, buffers = _Updates(inputs, self.tensors), self._buffer_parts(inputs, step.buffer_weights)
        unchanged = np.zeros(sum(math.prod(tensor.shape) for tensor in self._buffers))

        def rows() -> Iterator[Vector]:
            return map(OwnUpdate.load, step.corrected.own) if step.corrected else updates.of(step.nodes)

        for node, trained in zip(step.nodes, mix.parts(rows), strict=True):
            yield node, trained, buffers.pop(node, unchanged)
        # An aggregator that left out a node's update has still let its buffers count.
        yield from ((node, np.zeros(self.trained_size), part) for node, part in buffers.items())

    def _buffer_parts(self, inputs: RoundInputs, weights: Mapping[str, float]) -> dict[str, Vector]:
        if not (self._buffers and weights):
            return {}
        base, models = _joined(inputs.base, self._buffers), {one.node_id: one for one in inputs.candidates}
        rows = [_joined(models[node].buffers(), self._buffers) - base for node in weights]
        factors = np.array(list(weights.values()))
        mix = Mix(factors / factors.sum(), _joined(self.model(inputs.round_id), self._buffers) - base)
        return dict(zip(weights, mix.parts(lambda: rows), strict=True))

    def _replay(self, closed: Round) -> None:
        stages, number = Stages(), closed.number
        try:
            outcome = self._strategy.replay(closed, self._timeline.read_file, stages=stages)
        except RuleFailed as error:
            cause = error.__cause__
            raise cause if isinstance(cause, FedwitnessError) else InputError(f"cannot trace: {error}") from None
        before, signed = self.state(self.model(number - 1)), self.state(self.model(number))
        due = self.state(outcome.weights) if outcome.weights else before
        if norm(signed - due) > _ROUNDING * norm(due - before):
            self.departures.append(number)
        if stages.aggregate is None or stages.update is None or stages.step is None:
            return
        nodes, updates = list(stages.weights), _Updates(self._inputs(closed), self.tensors)
        last = [] if self._last_aggregate is None else [self._last_aggregate]

        def rows() -> Iterator[Vector]:
            yield from updates.of(nodes)
            yield from last

        mix = find_mix(rows, np.array([*stages.weights.values(), *[0.0] * len(last)]), stages.aggregate)
        if last and mix.result is not None:  # It works by coordinate, so what it seems to carry over is chance.
            last.clear()
            mix = find_mix(rows, np.array(list(stages.weights.values())), stages.aggregate)
        if has_state(self._strategy.rules.aggregator):
            self._last_aggregate = stages.aggregate
        factors, corrections = mix.factors[: len(nodes)], self._corrections
        self.steps[number] = Step(
            nodes=nodes,
            mix=Mix(factors),
            carried=float(mix.factors[len(nodes) :].sum()),
            gain=self._gain(number, stages.update, stages.step * self._timeline.task.server_learning_rate),
            result=None if mix.result is None else self._store(f"result-{number}", mix.result),
            buffer_weights=stages.buffer_weights,
            corrected=corrections.take_out(closed, nodes, updates.of(nodes), factors) if corrections else None,
        )

    def _gain(self, round_id: int, update: Vector, moved: Vector) -> float | Path:
        """Return each coordinate's gain. For an optimiser with no `decay`, it is the one number that fits best."""
        if self.decay is None:
            return float(moved @ update / (update @ update or 1))
        self._running_sum = total = self.decay * self._running_sum + update
        return self._store(f"gain-{round_id}", np.divide(moved, total, out=np.zeros_like(moved), where=total != 0))

    def _store(self, name: str, values: Vector) -> Path:
        np.save(path := self._scratch / f"{name}.npy", values)
        return path

    def _inputs(self, closed: Round) -> RoundInputs:
        return self._strategy.inputs_of(closed, self._timeline.read_file)


class _Updates:
    """A round's updates, as the clients or the groups sent them."""

    def __init__(self, inputs: RoundInputs, tensors: Sequence[Tensor]) -> None:
        origin, candidates = flatten(inputs.base, tensors), {one.node_id: one for one in inputs.candidates}

        def load(node: str) -> Vector:
            one: Candidate = candidates[node]
            with np.errstate(over="ignore"):
                return one.load_update() if one.load_update else np.nan_to_num(flatten(one.load(), tensors) - origin)

        self._load = cache(load) if origin.nbytes * len(candidates) <= _KEPT_BYTES else load

    def of(self, nodes: Sequence[str]) -> Iterator[Vector]:
        return map(self._load, nodes)


def _joined(model: Weights, tensors: Sequence[Tensor]) -> Vector:
    return np.concatenate([np.ravel(model[tensor.name]).astype(np.float64) for tensor in tensors])
