from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet

from .base import PrivacyAttack, PrivacyScore, RealData, require_continuous_inputs
from .matching import EXAMPLES, as_rows, nearest
from .model import ObservedModel
from .observation import Observation

# So many guesses are matched even if they are far off, so that the report can show the closest ones.
_ALWAYS_MATCHED = 1024
# One input may leave every unit off. The tolerance is wide enough for bfloat16.
_PROBES, _PROBE_TOLERANCE = 4, 0.1


@dataclass(frozen=True)
class LinearRecovery(PrivacyAttack):
    """Divides each first-layer unit's weight change by its bias change, which is a record if only one moved the unit.

    A record counts as recovered if each of its values is within `tolerance`, in the model's input scale.

    Source: Phong et al., "Privacy-Preserving Deep Learning via Additively Homomorphic Encryption", 2018.
    """

    tolerance: Annotated[float, Field(gt=0)] = 0.004

    metric = "share of the training records recovered exactly"
    control = "the same for records that nobody trained on"

    def check(self, data: DataSet) -> None:
        require_continuous_inputs(data)

    def check_model(self, model: ObservedModel) -> None:
        _input_layer(model)

    def infer(self, observation: Observation) -> Iterator[NDArray[Any]]:
        """Yield arrays of guessed inputs, one for each update."""
        if not observation.rounds:
            return
        (weight, bias), victims = _input_layer(observation.model), set(observation.victims)
        for one in observation.rounds:
            for update in one.updates:
                if not update.weights or victims.intersection(update.weights):
                    change = update.change()
                    yield _quotients(change[weight], change[bias])

    def score(self, guess: Iterable[NDArray[Any]], truth: RealData) -> PrivacyScore:
        trained, held_out = _Closest(truth.trained.inputs), _Closest(truth.held_out.inputs)
        for guesses in map(as_rows, guess):
            for records in trained, held_out:
                records.compare(guesses, self.tolerance)
        found = trained.errors <= self.tolerance
        shown = [n for n in np.argsort(trained.errors, kind="stable")[:EXAMPLES] if n in trained.guesses]
        return PrivacyScore(
            float(found.mean()),
            float((held_out.errors <= self.tolerance).mean()),
            f"{found.sum():,} of {len(found):,} records.",
            [(trained.guesses[n], truth.trained.inputs[n]) for n in shown],
        )


def _quotients(weight: NDArray[Any], bias: NDArray[Any]) -> NDArray[Any]:
    moved = bias != 0
    return np.asarray(weight[moved] / bias[moved, None])


def _input_layer(model: ObservedModel) -> tuple[str, str]:
    """Find the weight and the bias whose gradients for one input, divided, give that input."""
    rng = np.random.default_rng(0)
    for _ in range(_PROBES):
        probe = model.random_inputs(1, rng)
        gradients = model.gradients(probe, model.random_targets(1, rng))
        matrices = {name: values for name, values in gradients.items() if values.ndim == 2}
        vectors = {name: values for name, values in gradients.items() if values.ndim == 1 and values.any()}
        for weight, bias in product(matrices, vectors):
            if matrices[weight].shape == (len(vectors[bias]), probe.size):
                errors = np.abs(_quotients(matrices[weight], vectors[bias]) - probe.ravel())
                if np.median(errors.max(axis=1)) < _PROBE_TOLERANCE:
                    return weight, bias
    raise ValueError("it needs a model whose input goes straight into a trained linear layer with a bias, such as mlp")


class _Closest:
    """Keeps each record's closest guess so far, and the error of that guess's worst value."""

    def __init__(self, inputs: NDArray[Any]) -> None:
        self._rows = as_rows(inputs)
        self._least, self._most = self._rows.min(axis=0), self._rows.max(axis=0)
        self._seen = 0
        self.errors = np.full(len(inputs), np.inf)
        self.guesses: dict[int, NDArray[np.float64]] = {}

    def compare(self, guesses: NDArray[np.float64], tolerance: float) -> None:
        guesses = guesses[np.isfinite(guesses).all(axis=1)]
        self._seen += (count := len(guesses))
        if self._seen - count >= _ALWAYS_MATCHED:  # A guess outside the records' range is no record.
            guesses = guesses[((guesses >= self._least - tolerance) & (guesses <= self._most + tolerance)).all(axis=1)]
        if not len(guesses):
            return
        closest = nearest(guesses, self._rows)
        for guess, n, error in zip(guesses, closest, np.abs(guesses - self._rows[closest]).max(axis=1), strict=True):
            if error < self.errors[n]:
                self.errors[n], self.guesses[n] = error, guess
