"""An aggregator that looks for models which were trained mostly on one label."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import ModelSpec, Targets, Tensor

from ..weights import WHOLE, overlaps
from .base import LEAST_MAJORITY, Aggregator, CannotRun, Models, RuleContext, Updates, Vector, require
from .clustering import NOISE, Array, Labels, euclidean, hdbscan
from .geometry import cosines, gram, mean_of, norms, shrinkage, unforeseen

# How many sets of random inputs the models are run on.
_DRAWS = 3
# No ratio of probabilities counts as more than e to this power, so that the squares of their sums stay finite.
_LARGEST_EXPONENT = 100.0


@dataclass(frozen=True)
class DeepSight(Aggregator):
    """Leaves out the clusters of models that seem trained on few labels, clips to the median length, and averages.

    A model is suspicious if at most half as many of its output neurons changed much as in the median model. The models
    are clustered by those changes (NEUPs), by the cosines of their output biases, and by their predictions for
    `samples` random inputs (DDifs). A cluster goes if the share `tolerance` of it is suspicious, and a model in no
    cluster is judged alone. `layer` names the output layer's weights, if they are not the last.
    The paper's last round gives each cluster a model of its own. Here it is like any other round.

    Source: Rieger et al., "DeepSight: Mitigating Backdoor Attacks in Federated Learning Through Deep Model
    Inspection", 2022.
    """

    robust = runs_models = True
    uses_weights = False
    samples: Annotated[int, Field(ge=1, le=10**6)] = 20_000
    tolerance: Annotated[float, Field(gt=0, le=1)] = 1 / 3
    cluster_size: Annotated[int, Field(ge=2)] = 5
    layer: str | None = None
    filters = True

    def check(self, clients: int) -> None:
        require(clients >= LEAST_MAJORITY, f"at least {LEAST_MAJORITY} updates", clients)

    def check_model(self, model: ModelSpec, targets: Targets) -> None:
        if targets != "classes":
            raise CannotRun("it compares the probabilities of classes, so it needs objective: classification")
        assert model.encoding
        weight, classes = self._output_weight(model.tensors), model.encoding.classes
        if (neurons := weight.shape[_neuron_axis(weight)]) != classes and (neurons, classes) != (1, 2):
            raise CannotRun(
                f"it needs a trained output layer, and {weight.name!r} has {neurons} outputs for {classes} classes."
                " Train that layer, or name its weights in `layer`"
            )

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        energies, directions = self._output_changes(updates, context.tensors)
        is_out = _is_suspicious(energies, context)
        # Otherwise no clustering could change a verdict, and running the models is by far the slowest step.
        if is_out.any() and len(updates) >= 2 * self.cluster_size:
            labels = self._clusters(energies, directions, self._divisions(updates, energies.shape[1], context), context)
            for label in set(labels.tolist()) - {NOISE}:
                is_out[labels == label] = is_out[labels == label].mean() >= self.tolerance
        context.reject(is_out)
        lengths = norms(updates)
        return mean_of(updates, ~is_out, shrinkage(lengths, float(np.median(lengths))))

    def _output_weight(self, tensors: Sequence[Tensor]) -> Tensor:
        matrices = [tensor for tensor, _, _ in overlaps(tensors, WHOLE) if len(tensor.shape) > 1]
        if not matrices:
            raise CannotRun("it needs a trained output layer, and the model trains no matrix")
        if not (named := [tensor for tensor in matrices if self.layer in (None, tensor.name)]):
            last = ", ".join(tensor.name for tensor in matrices[-8:])
            raise CannotRun(f"its layer {self.layer!r:.80} is not among the trained matrices, which end with {last}")
        return named[-1]

    def _output_changes(self, updates: Updates, tensors: Sequence[Tensor]) -> tuple[Array, Updates]:
        """Return each model's normalised update energies, and the update of its output bias, or else of the weights."""
        weight = self._output_weight(tensors)
        places = {tensor.name: place for tensor, _, place in overlaps(tensors, WHOLE)}
        directions, axis = updates[:, places[weight.name]], _neuron_axis(weight)
        others = tuple(n for n in range(len(weight.shape)) if n != axis)
        energies = np.array([np.abs(row).reshape(weight.shape).sum(others, np.float64) for row in directions])
        if (bias := _bias_of(weight, tensors)) is not None:
            directions = updates[:, places[bias.name]]
            energies += np.abs(directions)
        squares = np.square(energies)
        totals = squares.sum(axis=1, keepdims=True)
        return squares / np.where(totals > 0, totals, 1), directions

    def _divisions(self, updates: Updates, neurons: int, context: RuleContext) -> Array:
        """Return the DDifs, as (draws, models, classes). They are the server's word."""
        found = context.server_data.run_models(partial(self._measure_divisions, updates, context))
        if found.shape != (_DRAWS, len(updates), max(2, neurons)):
            raise ValueError(f"the server's DDifs have the shape {found.shape}")
        return found

    def _measure_divisions(self, updates: Updates, context: RuleContext, models: Models) -> Array:
        from scipy.special import log_softmax  # Only now, since it is slow to import.

        def sums(inputs: Array) -> Array:
            before, ratios = log_softmax(models.logits(inputs), axis=1), []
            for update, client in zip(updates, context.node_ids, strict=True):
                exponents = log_softmax(models.logits(inputs, update, client), axis=1) - before
                ratios.append(np.exp(np.fmin(exponents, _LARGEST_EXPONENT)).sum(axis=0))  # NaN counts as the largest.
            return np.array(ratios)

        rng = np.random.default_rng(unforeseen(context).randint(2**32, size=4, dtype=np.int64))
        with np.errstate(all="ignore"):
            return np.array([sum(map(sums, models.noise(self.samples, rng))) / self.samples for _ in range(_DRAWS)])

    def _clusters(self, energies: Array, directions: Updates, divisions: Array, context: RuleContext) -> Labels:
        """Cluster the models by each feature, and then by how often that parted them."""

        def apart(distances: Array, rounded: RuleContext | None = None) -> Array:
            labels = hdbscan(distances, self.cluster_size, rounded)
            return np.asarray(np.not_equal.outer(labels, labels) | (labels == NOISE), np.float64)

        # What follows from the signed DDifs is exact. If they could make a near tie, a server could hide any cheat.
        by_outputs = sum(apart(euclidean(draw, draw)) for draw in divisions) / _DRAWS
        by_energies = apart(euclidean(energies, energies), context)
        merged = (by_outputs + by_energies + apart(1 - cosines(gram(directions)), context)) / 3
        np.fill_diagonal(merged, 0)
        return hdbscan(merged, self.cluster_size)


def _is_suspicious(energies: Array, context: RuleContext) -> Vector:
    """Count each model's threshold exceedings, and return which have at most half of the median's."""
    # A single output stands for two classes.
    limits = max(0.01, 1 / max(2, energies.shape[1])) * energies.max(axis=1, keepdims=True)
    has_moved = limits[:, 0] > 0
    context.decides_between(energies[has_moved], limits[has_moved])
    exceedings = np.count_nonzero(energies > limits, axis=1)
    median = np.median(exceedings)
    return np.asarray((exceedings <= median / 2) & (median > 0))


def _is_kernel(weight: Tensor) -> bool:
    return weight.name.endswith(".kernel")


def _neuron_axis(weight: Tensor) -> int:
    """Keras keeps a layer's outputs in the last axis of its `kernel`, and PyTorch in the first."""
    return len(weight.shape) - 1 if _is_kernel(weight) else 0


def _bias_of(weight: Tensor, tensors: Sequence[Tensor]) -> Tensor | None:
    layer = weight.name.removesuffix("kernel").removesuffix("weight")
    if _is_kernel(weight) and layer[:-1].isdecimal():  # A Keras model's tensors are numbered.
        layer = f"{int(layer[:-1]) + 1}."
    wanted = f"{layer}bias", [weight.shape[_neuron_axis(weight)]]
    return next((tensor for tensor in tensors if not tensor.buffer and (tensor.name, tensor.shape) == wanted), None)
