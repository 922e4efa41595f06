"""Builds a task's model from its record. A name on the ledger runs only if it is built in."""

import os
from collections.abc import Sequence

import torch

from fedwitness.chaincode.records import ModelSpec
from fedwitness.fl_nodes.defenses.traces import output_layer

from ..errors import BadSetting, InputError
from ..plugins.experiments import MODEL
from ..plugins.files import guarded, split_file_reference
from ..settings.groups import PlugIn

MAX_INPUT_VALUES = 2**20


def build_model(spec: ModelSpec, given: str | PlugIn | None) -> torch.nn.Module:
    if given is None and spec.name not in MODEL.built_in:
        raise InputError(f"the model {spec.name!r} is not built in. Name its file with --model FILE.py:FUNCTION.")
    if not spec.input_shape:
        raise InputError("this ledger does not declare the shape of an input. Give it, as in --input-shape 1,28,28.")
    entry = given if isinstance(given, PlugIn) else PlugIn(name=_absolute(given or spec.name))
    layer = output_layer(spec.tensors)
    classes = layer and max(2, layer.shape[0])  # A single output stands for two classes.
    try:
        bound = MODEL.bind(entry, input_shape=tuple(spec.input_shape), classes=classes, vocabulary=())
        if entry.name in MODEL.built_in:
            with torch.device("meta"):  # Takes no memory, whatever sizes a ledger names.
                _require_fit(guarded(f"building {entry.name}", bound), spec)
        model: torch.nn.Module = guarded(f"building {entry.name}", bound)
        _require_fit(model, spec)
        if torch.Size(spec.input_shape).numel() > MAX_INPUT_VALUES:
            raise BadSetting("", f"an input has more than {MAX_INPUT_VALUES} values")
        guarded("a trial on noise", lambda: model.eval()(torch.zeros(2, *spec.input_shape)))
    except BadSetting as error:
        raise InputError(f"feddebug needs a PyTorch model of images or features: {error.problem}") from None
    return model


def with_shape(spec: ModelSpec, input_shape: Sequence[int] | None) -> ModelSpec:
    if input_shape and spec.input_shape and list(input_shape) != spec.input_shape:
        raise InputError(f"the ledger declares inputs of the shape {spec.input_shape}. Leave out --input-shape.")
    return spec.model_copy(update={"input_shape": list(input_shape or spec.input_shape)})


def _absolute(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name)) if split_file_reference(name) else name


def _require_fit(model: object, spec: ModelSpec) -> None:
    if not isinstance(model, torch.nn.Module):
        raise BadSetting("", f"this one is a {type(model).__name__}")
    shapes = {name: list(values.shape) for name, values in model.state_dict().items()}
    if shapes != {tensor.name: tensor.shape for tensor in spec.tensors}:
        raise BadSetting("", "its tensors are not those that the task declares")
