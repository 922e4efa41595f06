"""The method of Gill, Anwar and Gulzar, "FedDebug: Systematic Debugging for Federated Learning Applications", 2023.

Where their paper and their code differ, this follows the code. Of the generators of inputs that the code offers, a
convolutional model gets `normal_` in place of the default, with which the method finds far fewer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from fedwitness.chaincode.records import ModelSpec
from fedwitness.fl_nodes.defenses.traces import output_layer
from fedwitness.fl_nodes.learning.torch_state import as_tensor
from fedwitness.fl_nodes.weights import Weights

from ..errors import InputError

INPUTS, THRESHOLD = 10, 0.003
# The code wants 3 clients to agree on an input, and one fewer after each minute. Counting candidates repeats.
_AGREEING, _CANDIDATES = (3, 2), 100
_NO_SELECTION_UP_TO = 10
# The pool is tried in parts, since the first often has enough, and each part loads every model again.
_PARTS_START_AT = [20, 60]


def shares_of_inputs(
    model: torch.nn.Module,
    spec: ModelSpec,
    clients: Sequence[Callable[[], Weights]],
    faults: int,
    rng: np.random.Generator,
) -> list[float]:
    """Return, for each client, the share of the inputs on which it is among the `faults` accused."""

    def loaded(client: Callable[[], Weights]) -> torch.nn.Module:
        model.load_state_dict({name: as_tensor(values) for name, values in client().items()})
        return model.eval()

    # Measured: convolutions give away far more on strong noise, and linear layers alone on a near-black image.
    draw = normal_inputs if any(isinstance(module, torch.nn.Conv2d) for module in model.modules()) else random_inputs
    with torch.no_grad():
        inputs = draw(spec, INPUTS, rng)
        if len(clients) > _NO_SELECTION_UP_TO:
            pool, predictions = draw(spec, len(_AGREEING) * _CANDIDATES, rng), []
            for part in pool.tensor_split(_PARTS_START_AT):
                scores = (scores_in(loaded(client)(part), spec) for client in clients)
                predictions.append(np.stack(list(map(predicted, scores)), axis=1))
                if len(chosen := selected(np.concatenate(predictions))) == INPUTS:
                    break
            inputs = torch.cat([pool[chosen], inputs])[:INPUTS]
        packed = np.stack([np.packbits(active_neurons(loaded(client), inputs), axis=1) for client in clients], axis=1)
    accused = [row for active in packed for row in leave_out(np.unpackbits(active, axis=1).astype(bool), faults)]
    return list((np.bincount(accused, minlength=len(clients)) / INPUTS).tolist())


def normal_inputs(spec: ModelSpec, count: int, rng: np.random.Generator) -> torch.Tensor:
    """Draw noise from N(0, 1), in the units that the model takes."""
    return torch.from_numpy(rng.standard_normal((count, *spec.input_shape), np.float32))


def random_inputs(spec: ModelSpec, count: int, rng: np.random.Generator) -> torch.Tensor:
    """Draw the authors' default: Kaiming-uniform noise where white is 1, standardised as the task's inputs are."""
    bound, by_channel = math.sqrt(6 / math.prod(spec.input_shape)), (-1,) + (1,) * (len(spec.input_shape) - 1)
    mean, deviation = (np.reshape(values, by_channel) for values in (spec.input_mean, spec.input_std))
    white = 255 if deviation.max() > 1 else 1
    noise = rng.uniform(-bound, bound, (count, *spec.input_shape))
    return torch.from_numpy(((white * noise - mean) / deviation).astype(np.float32))


def scores_in(outputs: object, spec: ModelSpec) -> torch.Tensor:
    """Return the outputs' only tensor, or the one named `logits`, or the only one as wide as the output layer."""
    if isinstance(outputs, Mapping):
        parts = [outputs["logits"]] if "logits" in outputs else list(outputs.values())
    elif hasattr(outputs, "logits"):
        parts = [outputs.logits]
    else:
        parts = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    tensors = [part for part in parts if isinstance(part, torch.Tensor) and part.ndim]
    if len(tensors) > 1 and (layer := output_layer(spec.tensors)):
        tensors = [tensor for tensor in tensors if tensor[0].numel() == layer.shape[0]]
    if len(tensors) != 1:
        raise InputError(f"feddebug cannot tell the scores in the model's {type(outputs).__name__}. Name them logits.")
    return tensors[0]


def predicted(scores: torch.Tensor) -> NDArray[np.int64]:
    """Return each input's class, from a score for each class or from one for the second of two."""
    scores = scores.reshape(len(scores), -1)
    if scores.shape[1] > 1:
        return scores.argmax(dim=1).numpy()
    is_probability = bool(((scores >= 0) & (scores <= 1)).all())
    return (scores[:, 0] > (0.5 if is_probability else 0)).long().numpy()


def selected(predictions: NDArray[np.int64]) -> list[int]:
    """Return the candidates on which a set of clients agrees that no earlier one showed."""
    chosen, seen = [], set[bytes]()
    for candidate, labels in enumerate(predictions):
        groups = (labels == label for label in dict.fromkeys(labels.tolist()))
        large = (group.tobytes() for group in groups if group.sum() >= _AGREEING[candidate // _CANDIDATES])
        if new := next((group for group in large if group not in seen), None):
            seen.add(new)
            chosen.append(candidate)
    return chosen[:INPUTS]


def active_neurons(model: torch.nn.Module, inputs: torch.Tensor) -> NDArray[np.bool_]:
    """Return, for each input, which outputs of the 2-D convolutions and linear layers are active."""
    layers: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(_note_active, layers)))
        for one in torch.split(inputs, 1):  # One at a time, since a layer's first axis need not be the batch.
            model(one)
    if not layers:
        raise InputError("feddebug reads 2-D convolutions and linear layers, and this model has neither")
    return torch.cat(layers).reshape(len(inputs), -1).numpy()


def leave_out(active: NDArray[np.bool_], faults: int) -> list[int]:
    """Accuse, in turn, the client without which the others share the most active neurons. A tie goes to the last."""
    left, accused = list(range(len(active))), []
    inactive_in = (~active).sum(axis=0)
    for _ in range(faults):
        off_alone = (~active[:, inactive_in == 1][left]).sum(axis=1)
        accused.append(left.pop(len(left) - 1 - int(off_alone[::-1].argmax())))
        inactive_in -= ~active[accused[-1]]
    return accused


def _note_active(layers: list[torch.Tensor], module: object, inputs: object, output: torch.Tensor) -> None:
    values = output.relu().flatten()
    low, high = values.aminmax()
    layers.append((values - low) / (high - low) > THRESHOLD)  # A constant layer gives NaN, and so is inactive.
