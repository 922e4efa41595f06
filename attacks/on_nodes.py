"""Puts attacks into a node's hooks, and reports each time that one changes something."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.hooks import Hooks, Report
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.randomness import seed_libraries
from fedwitness.fl_nodes.weights import Weights

from .base import NodeContext, overridden
from .campaign import Campaign

Value = TypeVar("Value")


class NodeAttacks(Hooks):
    """The campaigns run in the scenario's order, each on what the one before returned."""

    def __init__(
        self,
        node_id: str,
        campaigns: Sequence[Campaign],
        tensors: Sequence[Tensor],
        classes: int,
        report: Report,
    ) -> None:
        self._node_id = node_id
        self._campaigns: list[tuple[Campaign, dict[Any, Any]]] = [(c.for_one_node(), {}) for c in campaigns]
        self._buffers = {tensor.name for tensor in tensors if tensor.buffer}
        self._classes = classes
        self._report = report

    def data(self, samples: Samples, round_id: int, base: Weights) -> Samples:
        return self._run("attack_data", samples, partial(_samples, samples, self._classes), round_id, base)

    def training(self, settings: Hyperparameters, round_id: int, base: Weights) -> Hyperparameters:
        return self._run("attack_training", settings, partial(_require, Hyperparameters), round_id, base)

    def update(self, update: Weights, round_id: int, base: Weights) -> Weights:
        return self._run("attack_after_training", update, partial(_arrays, base), round_id, base)

    def record(self, fields: dict[str, Any], round_id: int, base: Weights) -> dict[str, Any]:
        return self._run("attack_record", fields, _fields, round_id, base)

    def aggregate(
        self, weights: Weights, round_id: int, base: Weights, included: Mapping[str, int]
    ) -> Weights:
        trained = {name: values for name, values in weights.items() if name not in self._buffers}
        check = partial(_same_model, trained)
        return weights | self._run("attack_aggregate", trained, check, round_id, base, included)

    def _run(
        self,
        hook: str,
        value: Value,
        check: Callable[[Any], Value],
        round_id: int,
        base: Weights,
        included: Mapping[str, int] | None = None,
    ) -> Value:
        for campaign, state in self._campaigns:
            if not (campaign.is_active(round_id) and overridden(campaign.attack, (hook,))):
                continue
            seed_libraries(campaign.rng(round_id, self._node_id, f"{hook}/libraries"))
            context = NodeContext(
                round_id=round_id,
                node_id=self._node_id,
                clients=campaign.clients,
                rng=campaign.rng(round_id, self._node_id, hook),
                state=state,
                extra=campaign.extra,
                classes=self._classes,
                global_model=copy.deepcopy(base),
                included=dict(included or {}),
            )
            result = campaign.call(hook, copy.deepcopy(value), context, check)
            if not _same(result, value):
                action = hook.removeprefix("attack_").replace("_", "-")
                self._report(
                    "act", attack=campaign.index, round_id=round_id, node_id=self._node_id, action=action
                )
            value = result
        return value


def _require(kind: type[Value], result: object) -> Value:
    if not isinstance(result, kind):
        raise TypeError(f"it must return {kind.__name__}, not {type(result).__name__}")
    return result


def _samples(given: Samples, classes: int, result: object) -> Samples:
    samples = _require(Samples, result)
    x, y = np.asarray(samples.x), np.asarray(samples.y)
    if x.shape[1:] != given.x.shape[1:]:
        raise ValueError(f"each input must keep the shape {given.x.shape[1:]}, not {x.shape[1:]}")
    if y.ndim != 1 or not np.isin(y, range(classes)).all():
        raise ValueError(f"each label must be a whole number from 0 to {classes - 1}")
    return Samples(x, y.astype(np.int64))


def _arrays(base: Weights, result: object) -> Weights:
    """NumPy widens to float64 at the slightest cause, which must not get an attack excluded for its dtype."""
    with np.errstate(over="ignore"):
        return {
            name: np.asarray(values, dtype=base[name].dtype if name in base else np.float32)
            for name, values in _require(dict, result).items()
        }


def _same_model(given: Weights, result: object) -> Weights:
    weights = _arrays(given, result)
    if {name: values.shape for name, values in weights.items()} != {n: v.shape for n, v in given.items()}:
        raise ValueError("it must return the same tensors, with the same shapes")
    return weights


def _fields(result: object) -> dict[str, Any]:
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in _require(dict, result).items()}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Samples):
        return _same(one.x, other.x) and _same(one.y, other.y)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    return bool(one == other)
