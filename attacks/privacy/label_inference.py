from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .base import PrivacyAttack, PrivacyScore, RealData
from .model import ObservedModel
from .observation import Observation, ObservedRound, Update

_RANDOM_INPUTS = 128
# The points along an update at which the model's mean prediction is taken.
_POINTS = 4
# Wide enough for bfloat16.
_PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class LabelInference(PrivacyAttack):
    """Estimates each victim's mix of classes from the output layer's bias in its first update.

    A step of SGD moves that bias by the mix less the model's mean prediction, which is measured on random inputs.

    Source: Wainakh et al., "User-Level Label Leakage from Gradients in Federated Learning", 2022.
    """

    needs_classes = True
    metric = "mean overlap between a client's guessed and real mix of classes"
    control = "the same for a guess of equal shares"

    def check_model(self, model: ObservedModel) -> None:
        _output_bias(model)

    def infer(self, observation: Observation) -> dict[str, NDArray[np.float64]]:
        """Return each victim's share of each class."""
        model = observation.model
        mixes = dict.fromkeys(observation.victims, np.full(model.classes, 1 / model.classes))
        if not observation.rounds:
            return mixes
        bias, noise = _output_bias(model), model.random_inputs(_RANDOM_INPUTS, observation.rng)
        for one, update, clients in observation.first_updates():
            start, change, predictions = one.global_model(), update.change(), []
            steps = _mean_steps(one, update)
            # The last step is taken one step short of the update's end.
            for part in (np.arange(_POINTS) + 0.5) / _POINTS * (1 - 1 / (steps or 2)):
                model.load(start, {name: part * delta for name, delta in change.items()})
                predictions.append(_by_class(model.gradients(noise, np.zeros(len(noise), np.int64))[bias]))
            predicted = np.maximum(np.mean(predictions, axis=0) + np.eye(1, model.classes)[0], 1e-9)
            moved = _by_class(change[bias]) / one.hyperparameters.learning_rate
            # With no count of the steps, take the fewest with which no share is negative.
            mix = np.maximum(predicted + moved / (steps or max(1, (-moved / predicted).max())), 0)
            if np.isfinite(mix).all() and mix.any():
                mixes |= dict.fromkeys(clients, mix / mix.sum())
        return mixes

    def score(self, guess: dict[str, NDArray[np.float64]], truth: RealData) -> PrivacyScore:
        overlaps = []
        for client in np.unique(truth.trained.clients):
            mix, labels = guess[client], truth.trained.y[truth.trained.clients == client]
            real = np.bincount(labels, minlength=len(mix)) / len(labels)
            overlaps.append([np.minimum(mix, real).sum(), np.minimum(1 / len(mix), real).sum()])
        value, control = np.mean(overlaps, axis=0).tolist()
        return PrivacyScore(value, control, f"The worst-hit client has {max(row[0] for row in overlaps):.3f}.")


def _mean_steps(one: ObservedRound, update: Update) -> float | None:
    """Return how many plain steps the update's clients took on average, if the observer can tell."""
    settings = one.hyperparameters
    if settings.optimizer != "sgd" or settings.momentum:
        return None
    if not update.num_samples:
        return settings.steps
    steps = [settings.step_count(update.num_samples[client]) for client in update.weights]
    return float(np.average(steps, weights=list(update.weights.values())))


def _by_class(bias: NDArray[np.floating]) -> NDArray[np.float64]:
    """Give a single output, which stands for the second of two classes, an entry for each."""
    return np.asarray([-bias[0], bias[0]] if len(bias) == 1 else bias, np.float64)


def _output_bias(model: ObservedModel) -> str:
    """Find the tensor whose gradient changes with the label as only the logits' own bias does."""
    probe = model.random_inputs(1, np.random.default_rng(0))
    first, second = (model.gradients(probe, np.array([label])) for label in (0, 1))
    expected = np.eye(1, model.classes, 1)[0] - np.eye(1, model.classes)[0]
    changes = {name: _by_class(first[name] - second[name]) for name in first if first[name].ndim == 1}
    for name, change in reversed(changes.items()):
        if change.shape == expected.shape and np.abs(change - expected).max() < _PROBE_TOLERANCE:
            return name
    raise ValueError("it needs a model whose last layer has a trained bias, and cross-entropy as its loss")
