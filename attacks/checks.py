"""Checks what a hook returned, and whether it changed anything."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar, cast, get_args

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import (
    Exclusion,
    FileFault,
    MetadataFault,
    TransferFault,
    WitnessOutcome,
    in_node_order,
)
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.weights import Weights, update_dtype

Value = TypeVar("Value")

_CLAIMABLE = ("absent", *get_args(TransferFault), *get_args(FileFault), *get_args(MetadataFault))


def require(kind: type[Value], result: object) -> Value:
    if not isinstance(result, kind):
        raise TypeError(f"it must return {kind.__name__}, not {type(result).__name__}")
    return result


def as_samples(given: Samples, data: DataSet, result: object) -> Samples:
    samples = require(Samples, result)
    x, y = np.asarray(samples.x), np.asarray(samples.y)
    if x.shape[1:] != given.x.shape[1:]:
        raise ValueError(f"each input must keep the shape {given.x.shape[1:]}, not {x.shape[1:]}")
    if data.targets == "classes" and (y.ndim != 1 or not np.isin(y, range(data.classes)).all()):
        raise ValueError(f"each label must be a whole number from 0 to {data.classes - 1}")
    if y.shape[1:] != given.y.shape[1:]:
        raise ValueError(f"each target must keep the shape {given.y.shape[1:]}, not {y.shape[1:]}")
    return Samples(x, y.astype(np.int64 if data.targets == "classes" else given.y.dtype))


def as_arrays(base: Weights, result: object, dtype_for: Callable[[Any], Any] = np.dtype) -> Weights:
    """Cast to the model's dtypes. NumPy widens to float64 at the slightest cause, which must not exclude an attack."""
    with np.errstate(over="ignore"):
        return {
            name: np.asarray(values, dtype=dtype_for(base[name].dtype) if name in base else np.float32)
            for name, values in require(dict, result).items()
        }


def as_update(base: Weights, result: object) -> Weights:
    return as_arrays(base, result, update_dtype)


def as_same_model(given: Weights, result: object) -> Weights:
    weights = as_arrays(given, result)
    if {name: values.shape for name, values in weights.items()} != {n: v.shape for n, v in given.items()}:
        raise ValueError("it must return the same tensors, with the same shapes")
    return weights


def as_fields(result: object) -> dict[str, Any]:
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in require(dict, result).items()}


def as_integers(given: NDArray[Any], result: object) -> NDArray[Any]:
    """Cast to the type of `given`. A negative number wraps around, as it does in a masked vector."""
    vector = np.asarray(result)
    if vector.shape != given.shape or vector.dtype.kind not in "iu":
        raise ValueError(f"it must return {len(given)} integers, not {vector.dtype} of the shape {vector.shape}")
    return vector.astype(given.dtype)


def as_count(result: object) -> int:
    if isinstance(result, bool) or not isinstance(result, int | np.integer):
        raise TypeError(f"it must return a whole number, not {result!r:.60}")
    return int(result)


def as_served(base: Weights, result: object) -> Weights | None:
    return None if result is None else as_arrays(base, result)


def as_exclusions(usable: Collection[str], result: object) -> dict[str, Exclusion]:
    reasons = dict(require(dict, result))
    for node_id, reason in reasons.items():
        if node_id not in usable:
            raise ValueError(f"{node_id!r:.80} has no usable model in this round")
        if reason not in _CLAIMABLE:
            raise ValueError(f"the reason must be one of {', '.join(_CLAIMABLE)}; not {reason!r:.60}")
    return reasons


def as_outcome(result: object) -> WitnessOutcome:
    if not (isinstance(result, str) and result in get_args(WitnessOutcome)):
        raise ValueError(f"it must return one of {', '.join(get_args(WitnessOutcome))}; not {result!r:.60}")
    return cast(WitnessOutcome, str(result))


def as_factors(usable: Collection[str], result: object) -> dict[str, float]:
    """Scale the factors so that the largest is 1, since only their ratios change anything."""
    factors = {node_id: float(factor) for node_id, factor in require(dict, result).items()}
    if factors.keys() != set(usable) or not all(0 < factor < np.inf for factor in factors.values()):
        raise ValueError("it must return a factor above 0 for each model")
    largest = max(factors.values())
    return {node_id: factor / largest for node_id, factor in factors.items()}


def as_cohort(members: Collection[str], result: object) -> list[str]:
    cohort = [str(node_id) for node_id in require(list, result)]
    if not cohort or len(set(cohort).intersection(members)) != len(cohort):
        raise ValueError("it must return one or more of context.members, each once")
    return in_node_order(cohort)


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Samples):
        return is_same(one.x, other.x) and is_same(one.y, other.y)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    return bool(one == other)
