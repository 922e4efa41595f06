"""Reads the model that `start_from` names, checks its weights, and encodes the data as that model expects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.data.targets import DESCRIPTIONS
from fedwitness.fl_nodes.exchange.store import file_digest
from fedwitness.fl_nodes.learning.validation import have_same_bytes
from fedwitness.fl_nodes.model_file import digest_of_weights, weights_from_bytes
from fedwitness.fl_nodes.weights import Weights, first_non_finite, is_float, numpy_dtype

from ..errors import BadSetting, FedwitnessError, InputError
from ..runs.folder import RunFolder
from ..runs.models import global_model, global_record
from ..runs.stored_ledger import holds_ledger
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from .encoding import as_the_task_reads_it

KEY = "start_from"


@dataclass(frozen=True)
class Source:
    """A model to start from: a safetensors file, or the final model of a run."""

    name: str
    sha256: str
    load: Callable[[], Weights]
    #: The task that trained it, which says how its data was encoded. A file has none.
    task: records.Task | None = None
    #: What the ledger says of the source, if the run that starts from it has begun already.
    declared: records.StartFrom | None = None

    def aligned(self, data: DataSet) -> DataSet:
        """Return the data with the scaling, features and class numbers that the source was trained on."""
        if not self.task:
            return data
        model = self.task.model
        try:
            if self.task.targets == "unknown":
                raise BadSetting("", "its Flower app keeps its data to itself")
            if data.targets != self.task.targets:
                raise BadSetting("", f"it has {DESCRIPTIONS[data.targets]}, not {DESCRIPTIONS[self.task.targets]}")
            if model.encoding is None:
                raise BadSetting("", "that task does not say how its data was encoded")
            own = encoding_of(data), list(data.mean), list(data.std)
            is_alike = own == (model.encoding, model.input_mean, model.input_std)
            return data if is_alike else as_the_task_reads_it(data, model)
        except BadSetting as error:
            cause = error.problem.partition(". ")[0].rstrip(".")  # The rest is advice for silos.
            raise BadSetting(
                KEY,
                f"this data cannot be encoded as for the task in {self.name}: {cause}. To take its weights all the "
                "same, save fedwitness.load_model(run) as a safetensors file, and start from that.",
            ) from None

    def weights_for(self, tensors: Sequence[records.Tensor], tied: Mapping[str, str]) -> Weights:
        """Load the source's values for a model's `tensors`, in their dtypes. `tied` maps further names to theirs.

        All trained tensors must be there. The frozen ones must be there all or none, and so must the buffers.
        """
        with _blamed_on_the_source():
            given = self.load()
        try:
            weights = _matched(_untied(given, tied), tensors)
        except ValueError as error:
            raise BadSetting(KEY, f"{self.name} {error}") from None
        is_of_a_round = self.task is None and Path(self.name).stem == self.sha256
        if is_of_a_round and any(tensor.frozen_sha256 and tensor.name not in weights for tensor in tensors):
            advice = "Name that run's folder, or save fedwitness.load_model(run, round) as a safetensors file."
            raise BadSetting(KEY, f"a round's file lacks the frozen tensors that it was trained with. {advice}")
        return weights

    def declaration(self, first_model: Weights) -> records.StartFrom:
        """Return what a task says of this source. `first_model` holds the tensors of a round's file."""
        first = digest_of_weights(first_model)
        return self.declared or records.StartFrom(name=self.name, sha256=self.sha256, first_model_sha256=first)


def read_source(scenario: Scenario, begun: RunFolder | None = None) -> Source | None:
    """Open the scenario's `start_from`, if it has one. Raises `BadSetting` if it cannot be used.

    `begun` is the folder of the run that is resumed, repaired or debugged. If its ledger holds a global model, that
    run's own files take the place of the source, which may then be gone. If it is there, it must be unchanged.
    """
    if scenario.start_from is None:
        return None
    path = Path(scenario.start_from)
    with _blamed_on_the_source():
        own = Timeline.read(begun) if begun and holds_ledger(begun) else None
        declared = own.task.start_from if own and own.tasks else None
        if declared and path.exists() and source_digest(path) != declared.sha256:
            raise InputError(f"{path} has changed since the run began. Put it back or move it away, or run anew.")
        if own and declared and own.rounds:
            # The newest model is never deleted, and it is the first for as long as the first is needed.
            load = partial(global_model, own, global_record(own))
            return Source(declared.name, declared.sha256, load, own.task, declared)
        return _open(path)


def source_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or that of a run's final model. Raises `FedwitnessError` if there is none."""
    return _open(path).sha256


def _open(path: Path) -> Source:
    name = path.absolute().name[:256]
    if path.is_file():
        return Source(name, file_digest(path), partial(_read_file, path))
    if not path.is_dir():
        raise InputError(f"there is no run folder or safetensors file {path}")
    if not holds_ledger(folder := RunFolder(path)):
        is_server = folder.nodes.is_dir()
        advice = "Copy the gateway's ledger/ into it." if is_server else "Name a run folder or a safetensors file."
        raise InputError(f"{path} holds no ledger. {advice}")
    timeline = Timeline.read(folder)
    record = global_record(timeline)
    if timeline.task.task_id not in timeline.finished:
        raise InputError(f"the run in {path} has not finished, so it has no final model. Resume it first.")
    return Source(name, record.sha256, partial(global_model, timeline, record), timeline.task)


def _read_file(path: Path) -> Weights:
    try:
        return weights_from_bytes(path.read_bytes())
    except SafetensorError:
        advice = "Save the weights with safetensors.torch.save_model or safetensors.numpy.save_file."
        raise InputError(f"{path} is not in the safetensors format. {advice}") from None
    except KeyError as dtype:
        raise InputError(f"{path} has a tensor of the dtype {dtype}, which a model file cannot hold") from None


def _untied(given: Weights, tied: Mapping[str, str]) -> Weights:
    """Give each tied tensor its first name only. A file may hold it under any or all of its names."""
    weights: Weights = {}
    for name, values in given.items():
        if not have_same_bytes(weights.setdefault(first := tied.get(name, name), values), values):
            raise ValueError(f"has different values for the names of {first!r}, which the model ties together")
    return weights


def _matched(given: Weights, tensors: Sequence[records.Tensor]) -> Weights:
    """Check `given` against the tensors, and convert it to their dtypes. Raises `ValueError` with a predicate."""
    unknown = sorted(given.keys() - {tensor.name for tensor in tensors})
    needed = {"trained tensor"} | {_kind(tensor) for tensor in tensors if tensor.name in given}
    if missing := [tensor for tensor in tensors if tensor.name not in given and _kind(tensor) in needed]:
        more = f", and {len(missing) - 1} more" * (len(missing) > 1)
        hint = f". It has {unknown[0][:200]!r}, which the model lacks" if unknown else ""
        raise ValueError(f"lacks the model's {_kind(missing[0])} {missing[0].name!r}{more}{hint}")
    if unknown:
        raise ValueError(f"has a tensor {unknown[0][:200]!r}, which the model lacks")
    weights = {}
    for tensor in (tensor for tensor in tensors if tensor.name in given):
        name, values, dtype = tensor.name, given[tensor.name], numpy_dtype(tensor.dtype)
        if list(values.shape) != tensor.shape:
            raise ValueError(f"has {name!r} in the shape {list(values.shape)}, and the model's is {tensor.shape}")
        with np.errstate(all="ignore"):
            weights[name] = values.astype(dtype, copy=False)
        if is_float(values.dtype) != is_float(dtype) or not (is_float(dtype) or (weights[name] == values).all()):
            raise ValueError(f"has {name!r} as {values.dtype}, and the model's is {dtype}")
    if broken := first_non_finite(weights):
        raise ValueError(f"has NaN or infinity in {broken!r}, or a value too large for the model's dtype")
    return weights


def _kind(tensor: records.Tensor) -> str:
    return "frozen tensor" if tensor.frozen_sha256 else "buffer" if tensor.buffer else "trained tensor"


@contextmanager
def _blamed_on_the_source() -> Iterator[None]:
    try:
        yield
    except (FedwitnessError, OSError) as error:
        raise BadSetting(KEY, str(error)) from None
