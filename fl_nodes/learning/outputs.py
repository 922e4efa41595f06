"""Finds the scores in what a model returns, and turns them into logits, for any library."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode.records import Tensor

from ..objectives.base import Activation, OutputSpec
from ..weights import Weights
from .engine import UnfitModel, perturbed

Array = NDArray[np.float64]

# A normal float32, whose inverse is one too.
_TINY = 1e-37
# Each has about an even chance, at worst, of moving a logit out of an activation's range.
_PERTURBATIONS = 24
# bfloat16 keeps two or three digits.
_TOLERANCE = 0.02
# A language model gives too many scores to examine them all.
_MOST_EXAMINED = 2**22


@dataclass(frozen=True)
class OutputFormat:
    """Where the scores are in a model's outputs, and what they are.

    Log-probabilities over the classes need no `activation`: they are their own logits.
    """

    path: tuple[Any, ...] = ()
    #: One score, for the second of two classes.
    is_single: bool = False
    #: Of the shape (samples,), where the objective wants (samples, 1).
    is_flat: bool = False
    activation: Activation | None = None
    #: Whether the library can give the activation's input, which stays exact where probabilities round to 0 or 1.
    is_recoverable: bool = False

    def select(self, outputs: Any) -> Any:
        """Pick the scores out of the model's outputs."""
        for key in self.path:
            is_attribute = isinstance(key, str) and not isinstance(outputs, Mapping)
            outputs = getattr(outputs, key) if is_attribute else outputs[key]
        return outputs

    def to_logits(self, ops: Any, scores: Any, *, is_recovered: bool = False) -> Any:
        """Convert scores to logits. `ops` is `torch` or `keras.ops`. Recovered scores are the activation's input."""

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
            return ops.reshape(scores, (-1, 1)) if self.is_flat else scores
        scores = ops.reshape(scores, (-1,))
        return ops.stack([ops.zeros_like(scores), scores], 1)


class Probe(Protocol):
    """Runs a model on one batch of `size` samples, in training mode or not."""

    size: int

    @property
    def forward(self) -> Callable[[Weights], Any]:
        """A function from weights to the model's outputs, as it returns them."""

    def recover(self, weights: Weights, select: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Return the scores, and the input of the softmax or sigmoid that gave them, or None."""

    def shape_of(self, value: Any) -> tuple[int, ...] | None:
        """Return a floating-point tensor's shape, and None for anything else."""

    def rows(self, tensor: Any, width: int, most: int) -> Array:
        """Reshape a tensor into rows of `width` values, and return the first `most`."""


def detect_format(probe: Probe, weights: Weights, tensors: Sequence[Tensor], spec: OutputSpec) -> OutputFormat:
    """Find out where a model's scores are and what they are. This leaves other weights in the model.

    Raises `UnfitModel` if the outputs hold no scores, or several.
    """
    path, shape = _locate(outputs := probe.forward(weights), probe, spec)
    is_short = shape != (probe.size, *spec.shape)
    found = OutputFormat(path, is_single=is_short and spec.allows_single, is_flat=is_short and not spec.allows_single)
    width = 1 if is_short else spec.shape[-1]
    allowed: Sequence[Activation] = ("sigmoid", "log-sigmoid") if found.is_single else spec.activations

    def rows(tensor: Any) -> Array:
        return probe.rows(tensor, width, max(1, _MOST_EXAMINED // width))

    if not _possible_activations(scores := rows(found.select(outputs)), sought := (*allowed, *spec.refused)):
        return found
    activated, logits = probe.recover(weights, found.select)
    if logits is not None and (known := _activation_between(rows(logits), rows(activated), sought)):
        if known in spec.refused:
            raise UnfitModel(f"it ends in a {known}, which cannot give the objective's targets. Remove the {known}")
        return replace(found, activation=known, is_recoverable=True)
    if not (possible := _possible_activations(scores, allowed)):
        return found

    # A new model's logits often lie between 0 and 1. Only probabilities stay there whatever the weights.
    has_moved = False
    for other in _perturbed_scores(lambda noisy: rows(found.select(probe.forward(noisy))), weights, tensors):
        possible = _possible_activations(other, possible)
        has_moved |= bool(np.abs(other - scores).max() > 0.1)
        if not possible or (has_moved and "softmax" in possible):
            break
    if possible and not has_moved and found.is_single:
        raise UnfitModel("its one score does not depend on its weights. Does it end in a softmax? Use a sigmoid")
    return replace(found, activation=possible[0]) if possible and has_moved else found


def require_scores(shape: Sequence[int], samples: int, spec: OutputSpec) -> None:
    """Raise `UnfitModel` unless this is the shape of the scores for so many samples."""
    if not _are_scores(shape, samples, spec):
        raise UnfitModel(f"{_wanted(samples, spec)}, not {list(shape)}")


def _shapes(samples: int, spec: OutputSpec) -> list[tuple[int, ...]]:
    if spec.allows_single:
        return [(samples, *spec.shape), (samples, 1), (samples,)]
    return [(samples, 1), (samples,)] if spec.shape == (1,) else [(samples, *spec.shape)]


def _are_scores(shape: Sequence[int], samples: int, spec: OutputSpec) -> bool:
    # `squeeze()` leaves one sample's one score with no axis at all.
    return (tuple(shape) or (1,)) in _shapes(samples, spec)


def _wanted(samples: int, spec: OutputSpec) -> str:
    *others, last = (str(list(shape)) for shape in _shapes(samples, spec))
    shapes = f"{', '.join(others)} or {last}" if others else last
    return f"for {samples} input{'s' * (samples != 1)} it must give scores of shape {shapes}"


def _locate(outputs: Any, probe: Probe, spec: OutputSpec) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """Return the path and shape of the tensor named `logits`, or else of the only one with the shape of scores."""
    shapes = dict(_tensors(outputs, probe))
    named = [path for path in shapes if path[-1:] == ("logits",)]
    paths = [path for path in named if len(path) == min(map(len, named))] or list(shapes)
    if len(paths) == 1:
        require_scores(shapes[paths[0]], probe.size, spec)
    fitting = [path for path in paths if _are_scores(shapes[path], probe.size, spec)]
    if len(fitting) == 1:
        return fitting[0], shapes[fitting[0]]
    listed = ", ".join(f"{'.'.join(map(str, path))!r} {list(shapes[path])}" for path in (fitting or paths)[:8])
    if fitting:
        raise UnfitModel(f"several of its outputs could be the scores: {listed}. Return one, or name it 'logits'")
    held = f"holds {listed}" if paths else "is no floating-point tensor and holds none"
    raise UnfitModel(f"{_wanted(probe.size, spec)}, and its {type(outputs).__name__} {held}")


def _tensors(value: Any, probe: Probe, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], tuple[int, ...]]]:
    if (shape := probe.shape_of(value)) is not None:
        yield path, shape
    else:
        for key, part in _parts(value).items():
            yield from _tensors(part, probe, (*path, key))


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if hasattr(value, "logits"):
        return {"logits": value.logits}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return {field.name: getattr(value, field.name) for field in fields(value)} if is_dataclass(value) else {}


def _possible_activations(rows: Array, allowed: Sequence[Activation]) -> list[Activation]:
    """Return those of `allowed` whose range holds these scores, the narrowest first."""
    is_in_range = ((rows >= 0) & (rows <= 1 + 1e-4)).all()
    holds: dict[Activation, Any] = {
        "softmax": is_in_range and np.allclose(rows.sum(axis=1), 1, atol=_TOLERANCE),
        "sigmoid": is_in_range,
        "log-sigmoid": (rows <= 0).all(),
    }
    return [activation for activation, is_possible in holds.items() if is_possible and activation in allowed]


def _activation_between(logits: Array, scores: Array, allowed: Sequence[Activation]) -> Activation | None:
    """Return the activation that turns the logits into the scores. There is none after a softmax over another axis."""
    expected: dict[Activation, Array] = {
        "softmax": np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)),
        "sigmoid": np.exp(-np.logaddexp(0, -logits)),
    }
    possible = (activation for activation in _possible_activations(scores, allowed) if activation in expected)
    return next((name for name in possible if np.allclose(scores, expected[name], _TOLERANCE, 1e-4)), None)


def _perturbed_scores(
    score: Callable[[Weights], Array], weights: Weights, tensors: Sequence[Tensor]
) -> Iterator[Array]:
    """Yield the scores under growing noise on the weights. Noise that the model overflows on or refuses is skipped."""
    rng, scale = np.random.default_rng(0), 1.0
    for _ in range(_PERTURBATIONS):
        try:
            scores = score(perturbed(weights, tensors, scale, rng))
        except UnfitModel:
            scores = None
        if scores is not None and np.isfinite(scores).all():
            yield scores
            scale = min(3 * scale, 10.0)
        else:
            scale /= 10
