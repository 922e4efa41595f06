"""What a hook may return, and whether it changed anything."""

from typing import Any, TypeVar

import numpy as np

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.weights import Weights

Value = TypeVar("Value")


def require(kind: type[Value], result: object) -> Value:
    if not isinstance(result, kind):
        raise TypeError(f"it must return {kind.__name__}, not {type(result).__name__}")
    return result


def as_samples(given: Samples, classes: int, result: object) -> Samples:
    samples = require(Samples, result)
    x, y = np.asarray(samples.x), np.asarray(samples.y)
    if x.shape[1:] != given.x.shape[1:]:
        raise ValueError(f"each input must keep the shape {given.x.shape[1:]}, not {x.shape[1:]}")
    if y.ndim != 1 or not np.isin(y, range(classes)).all():
        raise ValueError(f"each label must be a whole number from 0 to {classes - 1}")
    return Samples(x, y.astype(np.int64))


def as_arrays(base: Weights, result: object) -> Weights:
    """NumPy widens to float64 at the slightest cause, which must not get an attack excluded for its dtype."""
    with np.errstate(over="ignore"):
        return {
            name: np.asarray(values, dtype=base[name].dtype if name in base else np.float32)
            for name, values in require(dict, result).items()
        }


def as_same_model(given: Weights, result: object) -> Weights:
    weights = as_arrays(given, result)
    if {name: values.shape for name, values in weights.items()} != {n: v.shape for n, v in given.items()}:
        raise ValueError("it must return the same tensors, with the same shapes")
    return weights


def as_fields(result: object) -> dict[str, Any]:
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in require(dict, result).items()}


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Samples):
        return is_same(one.x, other.x) and is_same(one.y, other.y)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    return bool(one == other)
