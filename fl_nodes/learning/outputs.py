"""Finds the class scores in what a model returns, and turns them into logits, for any library."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..weights import Weights
from .engine import UnfitModel, perturbed

Activation = Literal["softmax", "sigmoid", "log-sigmoid"]
Array = NDArray[np.float64]

# A normal float32, whose inverse is one too.
_TINY = 1e-37
# Each has about an even chance, at worst, of moving a logit out of an activation's range.
_PERTURBATIONS = 24
# bfloat16 keeps two or three digits.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class OutputFormat:
    """Where the scores are in a model's outputs, and what they are.

    Log-probabilities over the classes need no `activation`: they are their own logits.
    """

    path: tuple[Any, ...] = ()
    #: One score, for the second of two classes.
    is_single: bool = False
    activation: Activation | None = None
    #: Whether the library can give the activation's input, which stays exact where probabilities round to 0 or 1.
    is_recoverable: bool = False

    def select(self, outputs: Any) -> Any:
        for key in self.path:
            is_attribute = isinstance(key, str) and not isinstance(outputs, Mapping)
            outputs = getattr(outputs, key) if is_attribute else outputs[key]
        return outputs

    def to_logits(self, ops: Any, scores: Any, *, is_recovered: bool = False) -> Any:
        """Gives (samples, classes). `ops` is `torch` or `keras.ops`. Recovered scores are the activation's input."""

        def log(values: Any) -> Any:
            return ops.log(ops.clip(values, _TINY, 2.0))

        match None if is_recovered else self.activation:
            case "softmax":
                scores = log(scores)
            case "sigmoid":
                scores = log(scores) - log(1 - scores)
            case "log-sigmoid":
                scores = scores - log(-ops.expm1(scores))
        if not self.is_single:
            return scores
        scores = ops.reshape(scores, (-1,))
        return ops.stack([ops.zeros_like(scores), scores], 1)


class Probe(Protocol):
    """Runs a model on one batch of `size` samples, in training mode or not."""

    size: int

    @property
    def forward(self) -> Callable[[Weights], Any]:
        """From weights to the model's outputs, as it returns them."""

    def recover(self, weights: Weights, select: Callable[[Any], Any]) -> tuple[Any, Any]:
        """The scores, and the input of the softmax or sigmoid that gave them, or None."""

    def as_array(self, value: Any) -> Array | None:
        """None for anything but a floating-point tensor."""


def detect_format(probe: Probe, weights: Weights, tensors: Sequence[Tensor], classes: int) -> OutputFormat:
    """Leaves other weights in the model. Raises `UnfitModel` if the outputs hold no scores, or several."""
    path, scores = _locate(probe.forward(weights), probe, classes)
    found = OutputFormat(path, is_single=scores.size == probe.size)
    if not (possible := _possible_activations(scores)):
        return found
    activated, logits = map(probe.as_array, probe.recover(weights, found.select))
    if activated is not None and logits is not None and (known := _activation_between(logits, activated)):
        return replace(found, activation=known, is_recoverable=True)

    # A new model's logits often lie between 0 and 1. Only probabilities stay there whatever the weights.
    has_moved = False
    for other in _perturbed_scores(probe, found, weights, tensors):
        possible = [activation for activation in _possible_activations(other) if activation in possible]
        has_moved |= bool(np.abs(other - scores).max() > 0.1)
        if not possible or (has_moved and "softmax" in possible):
            break
    if possible and not has_moved and found.is_single:
        raise UnfitModel("its one score does not depend on its weights. Does it end in a softmax? Use a sigmoid")
    return replace(found, activation=possible[0]) if possible and has_moved else found


def require_scores(shape: Sequence[int], samples: int, classes: int) -> None:
    if not _are_scores(shape, samples, classes):
        raise UnfitModel(f"{_wanted(samples, classes)}, not {list(shape)}")


def _are_scores(shape: Sequence[int], samples: int, classes: int) -> bool:
    single = [(samples, 1), (samples,), *([()] if samples == 1 else [])]
    return tuple(shape) == (samples, classes) or (classes == 2 and tuple(shape) in single)


def _wanted(samples: int, classes: int) -> str:
    shapes = f"[{samples}, {classes}]" + (f", [{samples}, 1] or [{samples}]" if classes == 2 else "")
    return f"for {samples} input{'s' * (samples != 1)} it must give scores of shape {shapes}"


def _locate(outputs: Any, probe: Probe, classes: int) -> tuple[tuple[Any, ...], Array]:
    """The tensor named `logits`, or else the only one that has the shape of scores."""
    arrays = dict(_arrays(outputs, probe))
    named = [path for path in arrays if path[-1:] == ("logits",)]
    paths = [path for path in named if len(path) == min(map(len, named))] or list(arrays)
    if len(paths) == 1:
        require_scores(arrays[paths[0]].shape, probe.size, classes)
    fitting = [path for path in paths if _are_scores(arrays[path].shape, probe.size, classes)]
    if len(fitting) == 1:
        return fitting[0], arrays[fitting[0]]
    listed = ", ".join(f"{'.'.join(map(str, path))!r} {list(arrays[path].shape)}" for path in (fitting or paths)[:8])
    if fitting:
        raise UnfitModel(f"several of its outputs could be the scores: {listed}. Return one, or name it 'logits'")
    held = f"holds {listed}" if paths else "is no floating-point tensor and holds none"
    raise UnfitModel(f"{_wanted(probe.size, classes)}, and its {type(outputs).__name__} {held}")


def _arrays(value: Any, probe: Probe, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Array]]:
    if (array := probe.as_array(value)) is not None:
        yield path, array
    else:
        for key, part in _parts(value).items():
            yield from _arrays(part, probe, (*path, key))


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "logits"):
        return {"logits": value.logits}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return {field.name: getattr(value, field.name) for field in fields(value)} if is_dataclass(value) else {}


def _possible_activations(scores: Array) -> list[Activation]:
    """Those whose range holds these scores, the narrowest first."""
    rows = scores.reshape(len(scores), -1)
    is_single, is_in_range = rows.shape[1] == 1, ((rows >= 0) & (rows <= 1 + 1e-4)).all()
    holds: dict[Activation, Any] = {
        "softmax": is_in_range and not is_single and np.allclose(rows.sum(axis=1), 1, atol=_TOLERANCE),
        "sigmoid": is_in_range,
        "log-sigmoid": is_single and (rows <= 0).all(),
    }
    return [activation for activation, is_possible in holds.items() if is_possible]


def _activation_between(logits: Array, scores: Array) -> Activation | None:
    """None if the scores are neither, as after a softmax over another axis."""
    logits, scores = logits.reshape(len(scores), -1), scores.reshape(len(scores), -1)
    expected: dict[Activation, Array] = {
        "softmax": np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
        "sigmoid": np.exp(-np.logaddexp(0, -logits)),
    }
    possible = (activation for activation in _possible_activations(scores) if activation in expected)
    return next((name for name in possible if np.allclose(scores, expected[name], _TOLERANCE, 1e-4)), None)


def _perturbed_scores(
    probe: Probe, found: OutputFormat, weights: Weights, tensors: Sequence[Tensor]
) -> Iterator[Array]:
    """The noise grows until the model overflows or refuses its weights, which says nothing of its scores."""
    rng, scale = np.random.default_rng(0), 1.0
    for _ in range(_PERTURBATIONS):
        try:
            scores = probe.as_array(found.select(probe.forward(perturbed(weights, tensors, scale, rng))))
        except UnfitModel:
            scores = None
        if scores is not None and np.isfinite(scores).all():
            yield scores
            scale = min(3 * scale, 10.0)
        else:
            scale /= 10
