"""Builds a task's model from its record. A name on the ledger runs only if it is built in."""

from collections.abc import Sequence
from typing import Any

import torch

from fedwitness.chaincode.records import ModelSpec
from fedwitness.fl_nodes.defenses.traces import output_layer

from ..errors import BadSetting, InputError
from ..inference.models import entry_of, require_fit
from ..plugins.experiments import MODEL
from ..plugins.files import guarded

MAX_INPUT_VALUES = 2**20


def build_model(spec: ModelSpec, given: Any) -> torch.nn.Module:
    """Build the model that is `given`, by name, entry or object, or else the task's built-in one."""
    if given is None and spec.name not in MODEL.built_in:
        raise InputError(f"the model {spec.name!r} is not built in. Name its file with --model FILE.py:FUNCTION.")
    if not spec.input_shape:
        raise InputError("this ledger does not declare the shape of an input. Give it, as in --input-shape 1,28,28.")
    layer = output_layer(spec.tensors)
    classes = spec.encoding.classes if spec.encoding else layer and max(2, layer.shape[0])  # One output, two classes.
    try:
        entry = entry_of(spec.name if given is None else given, "model")
        bound = MODEL.bind(entry, input_shape=tuple(spec.input_shape), classes=classes, vocabulary=())
        if entry.name in MODEL.built_in:
            with torch.device("meta"):  # Takes no memory, whatever sizes a ledger names.
                require_fit(guarded(f"building {entry.name}", bound), spec)
        model: torch.nn.Module = guarded(f"building {entry.name}", bound)
        require_fit(model, spec)
        if torch.Size(spec.input_shape).numel() > MAX_INPUT_VALUES:
            raise BadSetting("", f"an input has more than {MAX_INPUT_VALUES} values")
        guarded("a trial on noise", lambda: model.eval()(torch.zeros(2, *spec.input_shape)))
    except BadSetting as error:
        raise InputError(f"feddebug needs a PyTorch model of images or features: {error.problem}") from None
    return model


def with_shape(spec: ModelSpec, input_shape: Sequence[int] | None) -> ModelSpec:
    """Return the model's record with the input shape that the user gave, which an early ledger lacks."""
    if input_shape and spec.input_shape and list(input_shape) != spec.input_shape:
        raise InputError(f"the ledger declares inputs of the shape {spec.input_shape}. Leave out --input-shape.")
    return spec.model_copy(update={"input_shape": list(input_shape or spec.input_shape)})
