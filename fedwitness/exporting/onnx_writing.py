"""Writes a model as ONNX, with its preprocessing before it and its probabilities after it. Needs the extra `onnx`."""

import io
import json
import logging
import warnings
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ..errors import InputError
from ..extras import needing
from ..inference.inputs.columns import Columns
from ..inference.inputs.raw import RawInputs
from ..inference.inputs.task_format import TaskFormat
from .description import Description
from .onnx_running import INPUT, OnnxRunner, input_dtype
from .runner import Runner, noise

OPSET = 18
_IR_VERSION = 8  # The one that came with that opset, so that older runtimes read the file.
_SCALED, _SCORES = "scaled", "scores"
# The batches on which the file is compared with the model. None has the size at which it was traced.
_TRIAL_BATCHES, _TRACED_BATCH = (1, 2, 17), 3
# A share of the largest output. Two libraries round their sums differently.
_TOLERANCE = 1e-3


def onnx_model(description: Description, runner: Runner) -> tuple[bytes, dict[str, str]]:
    """Return the file's content, which is the same each time, and the versions of the libraries that made it."""
    task, is_torch = description.task_format(), hasattr(runner.engine, "state")
    if task.model.structure and task.model.structure.trace_varies:
        raise InputError("the model's operations depend on its inputs' values or on chance, so ONNX cannot hold it")
    try:
        with warnings.catch_warnings(action="ignore"):  # The comparison below decides.
            core = (_from_torch if is_torch else _from_keras)(runner.engine, noise(task, _TRACED_BATCH))
        content: bytes = _whole_model(core, description, task).SerializeToString(deterministic=True)
        _require_same_outputs(OnnxRunner(content, task), runner, task)
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"the model cannot be written as ONNX: {cause!s:.500}") from None
    return content, {name: version(name).partition("+")[0] for name in ("onnx", "torch" if is_torch else "tf2onnx")}


def _from_torch(engine: Any, example: NDArray[Any]) -> onnx.ModelProto:
    import torch

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = engine.state.module

        def forward(self, inputs: torch.Tensor) -> Any:
            return engine.logits(inputs).float()

    names: dict[str, Any] = {"input_names": [_SCALED], "output_names": [_SCORES], "dynamic_axes": {_SCALED: [0]}}
    file: Any = io.BytesIO()
    torch.onnx.export(Logits().eval(), (torch.from_numpy(example),), file, opset_version=OPSET, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def _from_keras(engine: Any, example: NDArray[Any]) -> onnx.ModelProto:
    import keras

    if keras.backend.backend() != "tensorflow":
        raise InputError("a Keras model needs the backend tensorflow for that")
    with needing("onnx"):
        import tensorflow as tf
        import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    signature = [tf.TensorSpec((None, *example.shape[1:]), example.dtype, name=_SCALED)]
    function = tf.function(lambda inputs: tf.cast(engine.logits(inputs), "float32"))
    core: onnx.ModelProto = tf2onnx.convert.from_function(function, signature, opset=OPSET)[0]
    return core


class _Graph:
    """Gathers nodes in order, and names each value by its place. No name is left that tells of a file or a process."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._count = 0

    def add(self, operation: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input is a name, or else an array."""
        names = [
            value if isinstance(value, str) else self._constant(numpy_helper.from_array(value)) for value in inputs
        ]
        self.nodes.append(helper.make_node(operation, names, [name or self._name()], **attributes))
        return str(self.nodes[-1].output[0])

    def include(self, graph: onnx.GraphProto, source: str) -> str:
        """Add a graph, in the order in which its one output needs the nodes. Its one input is `source`."""
        names, pending = {"": "", graph.input[0].name: source}, [graph.output[0].name]
        stored = {tensor.name: tensor for tensor in graph.initializer}
        makers = {output: node for node in graph.node for output in node.output}
        while pending:
            if (name := pending[-1]) in names:
                pending.pop()
            elif name in stored:
                names[name] = self._constant(numpy_helper.from_array(numpy_helper.to_array(stored[name])))
            elif lacking := [own for own in makers[name].input if own not in names]:
                pending += reversed(lacking)
            else:
                self._copy(makers[name], names)
        return names[graph.output[0].name]

    def _copy(self, node: onnx.NodeProto, names: dict[str, str]) -> None:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise InputError("its graph has a loop or a branch")
        names |= {output: self._name() for output in node.output if output}
        inputs, outputs = ([names[own] for own in side] for side in (node.input, node.output))
        self.nodes.append(helper.make_node(node.op_type, inputs, outputs, domain=node.domain or None))
        self.nodes[-1].attribute.extend(sorted(node.attribute, key=lambda attribute: attribute.name))

    def _constant(self, tensor: onnx.TensorProto) -> str:
        tensor.name = self._name()
        self.constants.append(tensor)
        return tensor.name

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"


def _whole_model(core: onnx.ModelProto, description: Description, task: TaskFormat) -> onnx.ModelProto:
    graph, shape = _Graph(), [len(task.columns.names)] if task.columns else task.input_shape
    outputs = _add_outputs(graph, graph.include(core.graph, _add_scaling(graph, task)), task)
    x = helper.make_tensor_value_info(INPUT, helper.np_dtype_to_tensor_dtype(input_dtype(task)), ["batch", *shape])
    whole = helper.make_graph(graph.nodes, "model", [x], outputs, graph.constants)
    model = helper.make_model(
        whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION, producer_name="fedwitness"
    )
    known = description.model_dump(include={"origin", "outputs", "columns"}, exclude_none=True)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in known.items()})
    return model


def _add_scaling(graph: _Graph, task: TaskFormat) -> str:
    """Do what `RawInputs.encoded` does, with the same operations in the same precision."""
    x, encoding, model = INPUT, task.encoding, task.model
    if task.is_text:
        return x
    if task.columns:
        x = _add_features(graph, task.columns)
    if encoding.feature_mean:
        x = graph.add("Div", graph.add("Sub", x, np.array(encoding.feature_mean)), np.array(encoding.feature_std))
        x = graph.add("Cast", x, to=TensorProto.FLOAT)
    by_channel = (-1,) + (1,) * (len(task.input_shape) - 1)
    mean, std = (np.asarray(values, np.float32).reshape(by_channel) for values in (model.input_mean, model.input_std))
    return graph.add("Div", graph.add("Sub", x, mean), std)


def _add_features(graph: _Graph, columns: Columns) -> str:
    """Do what `Columns.features` does."""
    cells = graph.add("Gather", INPUT, columns.sources, axis=1)
    gaps = graph.add("IsNaN", cells)
    flags = (
        graph.add("Cast", flag, to=TensorProto.DOUBLE) for flag in (gaps, graph.add("Equal", cells, columns.values))
    )
    others = graph.add("Where", columns.is_gap, *flags)
    return graph.add("Where", columns.is_number, graph.add("Where", gaps, columns.values, cells), others)


def _add_outputs(graph: _Graph, scores: str, task: TaskFormat) -> list[onnx.ValueInfoProto]:
    encoding = task.encoding
    shape: list[str | int] = ["batch", encoding.classes]
    declared: dict[str, tuple[int, list[str | int]]]
    if task.targets == "numbers":
        spread = graph.add("Mul", graph.add("Cast", scores, to=TensorProto.DOUBLE), np.array(encoding.target_std))
        graph.add("Add", spread, np.array(encoding.target_mean), name="prediction")
        return [helper.make_tensor_value_info("prediction", TensorProto.DOUBLE, shape)]
    logits = graph.add("Identity", scores, name="logits")
    if task.targets == "labels":
        graph.add("Sigmoid", logits, name="probabilities")
        graph.add("Greater", logits, np.zeros((), np.float32), name="prediction")
        declared = {"prediction": (TensorProto.BOOL, shape)}
    else:
        graph.add("Softmax", logits, name="probabilities", axis=1)
        best = graph.add("ArgMax", logits, axis=1, keepdims=0)
        graph.add("Gather", np.array(task.labels, object), best, name="prediction")
        declared = {"prediction": (TensorProto.STRING, shape[:1])}
    declared |= dict.fromkeys(("probabilities", "logits"), (TensorProto.FLOAT, shape))
    return [helper.make_tensor_value_info(name, *kind) for name, kind in declared.items()]


def _require_same_outputs(written: OnnxRunner, runner: Runner, task: TaskFormat) -> None:
    inputs, start = _trial_inputs(task), 0
    for size in _TRIAL_BATCHES:
        rows, start = slice(start, start + size), start + size
        given, expected = written(inputs, rows).values, runner(inputs, rows).values
        # Under regression, the label's mean and deviation must not hide a difference.
        mean, std = task.encoding.target_mean or 0.0, task.encoding.target_std or 1.0
        given, expected = ((values - mean) / std for values in (given, expected))
        if not np.allclose(given, expected, rtol=0, atol=_TOLERANCE * max(1, np.abs(expected).max())):
            raise InputError("the graph gives other outputs than the model")


def _trial_inputs(task: TaskFormat) -> RawInputs:
    """Make up raw inputs round the training mean. A table's have its categories, and gaps."""
    x, model, encoding = noise(task, sum(_TRIAL_BATCHES)), task.model, task.encoding
    if task.is_text:
        return RawInputs(x)
    x = (x.T * np.reshape(model.input_std, (-1, 1)) + np.reshape(model.input_mean, (-1, 1))).T
    x = x * (encoding.feature_std or 1.0) + (encoding.feature_mean or 0.0)
    if not (columns := task.columns):
        return RawInputs(x)
    rng, cells = np.random.default_rng(0), np.empty((len(x), len(columns.names)))
    cells[:, columns.sources[columns.is_number]] = x[:, columns.is_number]
    for n, name in enumerate(columns.names):
        if name in columns.categories:
            cells[:, n] = rng.choice([*columns.categories[name].values(), np.nan], len(x))
    cells[-1] = np.nan
    return RawInputs(cells, is_by_column=True)
