"""Reads model.safetensors, which holds the trained, the frozen and the tied tensors together."""

from pathlib import Path

from fedwitness.chaincode.records import ModelSpec
from fedwitness.fl_nodes.model_file import digest_of_weights, load_weights
from fedwitness.fl_nodes.weights import UnusableModel, Weights, with_tied


def unfrozen(model: ModelSpec) -> ModelSpec:
    """List the frozen tensors with the others."""
    frozen = model.frozen.tensors if model.frozen else []
    return model.model_copy(update={"tensors": [*model.tensors, *frozen], "frozen": None})


def read_weights(path: Path, model: ModelSpec, sha256: str) -> Weights | None:
    """Return the whole model, or None unless the file holds the one whose trained tensors have this digest.

    Each frozen tensor is checked against its own digest in `model`, and a tied name gets its first name's values.
    """
    tensors = {tensor.name: tensor for tensor in unfrozen(model).tensors}
    try:
        tied = [tensors[first].model_copy(update={"name": name}) for name, first in model.tied.items()]
        weights = load_weights(path, [*tensors.values(), *tied])
    except (UnusableModel, KeyError, FileNotFoundError):
        return None
    is_named = digest_of_weights({tensor.name: weights[tensor.name] for tensor in model.tensors}) == sha256
    return with_tied(weights, model.tied) if is_named else None
