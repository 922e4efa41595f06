"""Builds and checks a scenario's model, describes it for the task, and starts an engine in each process."""

import inspect
import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.file_format import file_pieces
from fedwitness.fl_nodes.learning.engine import Engine, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.own_engine import OwnEngine
from fedwitness.fl_nodes.learning.task_engine import TaskEngine
from fedwitness.fl_nodes.learning.trial import run_trial
from fedwitness.fl_nodes.model_file import digest_of_weights, load_weights
from fedwitness.fl_nodes.nodes.steps import LEAST_LIMIT
from fedwitness.fl_nodes.randomness import derive
from fedwitness.fl_nodes.weights import Weights, first_non_finite, size_limit, values_digest, with_tied
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..extras import install_hint
from ..plugins.experiments import MODEL
from ..plugins.files import public_name
from ..scenarios.schema import Scenario
from .kept_weights import KeptWeights
from .start_from import Source
from .structure import declared_parameters, declared_structure
from .training import engine_options, hyperparameters_of, require_training

TORCH_ENGINE = "fedwitness.fl_nodes.learning.torch_engine"
_KERAS_ENGINE = "fedwitness.fl_nodes.learning.keras_engine"


@dataclass(frozen=True)
class _Description:
    spec: records.ModelSpec
    #: The first values of all tensors, frozen ones included.
    weights: Weights
    start_from: records.StartFrom | None
    #: The module of its engine's class.
    engine_module: str


# The arguments of a `BadSetting`, which itself does not survive pickling.
_Problem = tuple[str, str]
_to_describe: list[Callable[[], _Description | _Problem]] = []


def is_fork_safe(scenario: Scenario) -> bool:
    """Whether the model may run before a fork. TensorFlow and CUDA may not, and a user's model may use either."""
    return scenario.model.name in MODEL.built_in and scenario.device == "cpu"


class Learner:
    """A scenario's model. Creating one checks the model against the data, and raises `BadSetting` if it does not fit.

    `client_sizes` are the numbers of the clients' training samples. Without them, the model must take a batch of one.
    `source` gives the first weights, and `data` must then be `source.aligned`. Otherwise they follow from `seed`, which
    by default follows from the scenario's.
    """

    def __init__(
        self,
        scenario: Scenario,
        data: DataSet,
        *,
        will_fork: bool,
        client_sizes: Collection[int] | None = None,
        source: Source | None = None,
        seed: str | None = None,
    ) -> None:
        self.seed = seed or derive(scenario.seed, 0, SERVER, "model").hex()
        self._scenario = scenario
        self._data = data
        self._source = source
        self._client_sizes = client_sizes
        self._build = MODEL.bind(
            scenario.model, input_shape=data.input_shape, classes=data.classes, vocabulary=data.vocabulary
        )
        described = self._describe() if is_fork_safe(scenario) or not will_fork else self._describe_in_a_fork()
        if isinstance(described, tuple):
            raise BadSetting(*described)
        self.is_torch = described.engine_module == TORCH_ENGINE
        if self.is_torch:
            import_module(TORCH_ENGINE)  # Once, for all the processes that fork from here.
        self.spec, self._weights, self.start_from = described.spec, KeptWeights(described.weights), described.start_from
        self.gives_logits = described.engine_module in (TORCH_ENGINE, _KERAS_ENGINE)
        self._engines: list[tuple[records.ModelSpec, Engine]] = []

    @property
    def engine(self) -> Engine:
        """The engine for a new task of this scenario."""
        return self.engine_for(self.spec)

    def engine_for(
        self, spec: records.ModelSpec, frozen_file: Callable[[records.FrozenFile], Path] | None = None
    ) -> Engine:
        """Return an engine whose weights are exactly `spec.tensors`, for a `spec` that `fits`.

        It holds `first_model(spec)` at first. `frozen_file` is called for the task's file of frozen tensors, but only
        if this model has other frozen values. Raises `UnusableModel` if that file has not the task's values either.
        """
        for known, engine in self._engines:
            if (known.tensors, known.frozen, known.tied) == (spec.tensors, spec.frozen, spec.tied):
                return engine
        whole = self._started[0]
        frozen = self._frozen_values(spec.frozen, frozen_file) if spec.frozen else {}
        whole.set_parameters(with_tied(self._first_tensors(spec) | frozen, spec.tied))
        if frozen:
            # The engine's own arrays, which it knows again without comparing them. It also frees `frozen`.
            frozen = {name: values for name, values in whole.get_parameters().items() if name in frozen}
        engine = cast(Engine, TaskEngine(whole, frozen, spec.tied))
        self._engines.append((spec, engine))
        return engine

    def fits(self, spec: records.ModelSpec) -> bool:
        """Whether a task's model has this one's tensors, whatever their values. `spec` may be in either layout."""
        return _all_tensors(spec) == _all_tensors(self.spec) and spec.tied.items() <= self.spec.tied.items()

    def frozen_weights(self) -> Weights:
        """Return the content of the file `self.spec.frozen`, which is empty if nothing is frozen. Do not change it."""
        weights = self._weights.read()
        return {t.name: weights[t.name] for t in (self.spec.frozen.tensors if self.spec.frozen else [])}

    def first_model(self, spec: records.ModelSpec) -> Weights:
        """Return the first global model of a task whose `spec` fits."""
        return {name: values.copy() for name, values in self._first_tensors(spec).items()}

    def whole_model(
        self, spec: records.ModelSpec, weights: Weights, frozen_file: Callable[[records.FrozenFile], Path] | None = None
    ) -> Weights:
        """Add the task's frozen tensors and tied names to a round's `weights`. `frozen_file` is as in `engine_for`."""
        return cast(TaskEngine, self.engine_for(spec, frozen_file)).whole_model(weights)

    def _first_tensors(self, spec: records.ModelSpec) -> Weights:
        whole = with_tied(self._weights.read(), self.spec.tied)
        return {tensor.name: whole[tensor.name] for tensor in spec.tensors}

    def _frozen_values(self, file: records.FrozenFile, fetch: Callable[[records.FrozenFile], Path] | None) -> Weights:
        # A builder with a generator of its own draws other values in each process, and the task pins the first.
        if file == self.spec.frozen:
            return self.frozen_weights()
        own = with_tied(self._weights.read(), self.spec.tied)
        other = next((t.name for t in file.tensors if values_digest(own[t.name]) != t.frozen_sha256), None)
        if other is None:
            return {tensor.name: own[tensor.name] for tensor in file.tensors}
        if fetch is None:
            raise BadSetting("model", f"its frozen tensor {other!r} has other values than the task pins")
        return load_weights(fetch(file), file.tensors)

    @cached_property
    def _started(self) -> tuple[Engine, list[records.Tensor]]:
        return start_engine(
            self._build,
            self._data,
            self._scenario.device,
            int(self.seed, 16),
            self._scenario.clients.batch_size,
            **engine_options(self._scenario),
        )

    def _describe_in_a_fork(self) -> _Description | _Problem:
        _to_describe.append(self._describe)
        seconds = math.ceil(max(self._scenario.server.round_timeout, LEAST_LIMIT))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as trial:
            process, described = trial.submit(os.getpid).result(), trial.submit(_describe_last)
            # Second by second, so that a pause of any length counts as one.
            if any(wait([described], 1).done for _ in range(seconds)):
                return described.result()
            os.kill(process, signal.SIGKILL)
        return "model", (
            f"{public_name(self._scenario.model.name)} was not built and tried within {seconds} s. "
            "To give it longer, raise server.round_timeout."
        )

    def _describe(self) -> _Description | _Problem:
        """Build and try the model. Return its description, or what is wrong with it."""
        name = public_name(self._scenario.model.name)
        try:
            engine, tensors = self._started
            require_training(engine, self._scenario)
            model = self._scenario.model
            pinned = {"parameters": declared_parameters(model), "structure": declared_structure(model, engine.trace())}
            if self._source:
                tensors = _start_from(self._source, engine, tensors)
            if broken := first_non_finite(weights := engine.get_parameters()):
                raise UnfitModel(f"{broken!r} holds NaN or infinity. Register a mask with persistent=False")
            # A built-in model is known to train, and a backward pass here could break autograd in every later fork.
            # An own learner's `train` may be slow, or need a client's whole data.
            if not (is_fork_safe(self._scenario) or isinstance(engine, OwnEngine)):
                settings = hyperparameters_of(self._scenario)
                tensors = run_trial(engine, tensors, self._data.train, settings, self._client_sizes)
            scaling = {
                "input_mean": list(map(float, self._data.mean)),
                "input_std": list(map(float, self._data.std)),
                "input_shape": list(self._data.input_shape),
            }
            tied = _ties(weights)
            weights = {name: values for name, values in weights.items() if name not in tied}
            layout = _layout([tensor for tensor in tensors if tensor.name in weights], weights)
            spec = parse(records.ModelSpec, {"name": name, "tied": tied, **layout, **scaling, **pinned})
            first = {tensor.name: weights[tensor.name] for tensor in spec.tensors}
            declared = self._source.declaration(first) if self._source else None
            return _Description(spec, weights, declared, type(engine).__module__)
        except BadSetting as error:
            return error.key, error.problem
        except (UnfitModel, Refusal) as error:
            key = error.key if isinstance(error, UnfitModel) else "model"
            return key, f"{name}: {error}" if key == "model" else str(error)
        except Exception as error:
            problem = f"building {name} failed: {type(error).__name__}: {error}{install_hint(error)}"
            if isinstance(error, TypeError) and "vocabulary" in inspect.signature(self._build).parameters:
                problem = (
                    f"{problem.rstrip('.')}. `vocabulary` is the list of tokens, and len(vocabulary) their number."
                )
            return "model", problem


def _describe_last() -> _Description | _Problem:
    """Describe the newest learner. A fork inherits it, which is as well, since it cannot be pickled."""
    return _to_describe[-1]()


def _start_from(source: Source, engine: Engine, tensors: list[records.Tensor]) -> list[records.Tensor]:
    """Put the source's weights into the engine. Returns `tensors` with the digests of the new frozen values."""
    own = engine.get_parameters()
    tied = _ties(own)
    given = source.weights_for([tensor for tensor in tensors if tensor.name not in tied], tied)
    engine.set_parameters(with_tied(own | given, tied))
    return [
        tensor.model_copy(update={"frozen_sha256": values_digest(given[tensor.name])})
        if tensor.frozen_sha256 and tensor.name in given
        else tensor
        for tensor in tensors
    ]


def _ties(weights: Weights) -> dict[str, str]:
    """Map each further name of a tensor to its first. An engine gives tied names the same array."""
    first: dict[int, str] = {}
    return {name: known for name, values in weights.items() if (known := first.setdefault(id(values), name)) != name}


def _layout(tensors: list[records.Tensor], weights: Weights) -> dict[str, Any]:
    """Split the tensors into the fields `tensors` and `frozen` of a `ModelSpec`."""
    moving, frozen = [t for t in tensors if not t.frozen_sha256], [t for t in tensors if t.frozen_sha256]
    for kind, part in ("trained", moving), ("frozen", frozen):
        if size_limit(part) > records.MAX_MODEL_BYTES:
            raise UnfitModel(f"its {kind} part is larger than {records.MAX_MODEL_BYTES} bytes")
    if not frozen:
        return {"tensors": moving}
    content = {tensor.name: weights[tensor.name] for tensor in frozen}
    size = sum(piece.nbytes for piece in file_pieces(content))
    file = {"sha256": digest_of_weights(content), "size": size, "tensors": frozen}
    return {"tensors": moving, "frozen": file}


def _all_tensors(spec: records.ModelSpec) -> dict[str, tuple[Any, ...] | None]:
    listed = {t.name: t.layout[1:] for t in (*spec.tensors, *(spec.frozen.tensors if spec.frozen else ()))}
    return {**listed, **{name: listed.get(first) for name, first in spec.tied.items()}}
