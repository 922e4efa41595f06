"""A scenario's model, with an engine for each process."""

import math
import multiprocessing
import os
import signal
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor, wait
from functools import cached_property

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.learning.engine import Engine, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.own_engine import OwnEngine
from fedwitness.fl_nodes.learning.trial import run_trial
from fedwitness.fl_nodes.learning.validation import have_same_bytes
from fedwitness.fl_nodes.nodes.steps import LEAST_LIMIT
from fedwitness.fl_nodes.randomness import derive
from fedwitness.fl_nodes.weights import Weights, first_non_finite, size_limit
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..extras import install_hint
from ..plugins.experiments import MODEL
from ..plugins.files import public_name
from ..scenarios.schema import Scenario
from .training import engine_options, hyperparameters_of

# The model's record and the values of its frozen tensors, or what is wrong with it.
_Description = tuple[records.ModelSpec, Weights] | str
_to_describe: list[Callable[[], _Description]] = []


def is_fork_safe(scenario: Scenario) -> bool:
    """TensorFlow and CUDA do not survive a fork once they have run, and a user's model may use either."""
    return scenario.model.name in MODEL.built_in and scenario.device == "cpu"


class Learner:
    """Creating one checks the model, and raises `BadSetting` if it does not fit.

    `client_sizes` are the numbers of the clients' training samples. Without them, the model must take a batch of one.
    """

    def __init__(
        self, scenario: Scenario, data: DataSet, *, will_fork: bool, client_sizes: Collection[int] | None = None
    ) -> None:
        self._scenario = scenario
        self._data = data
        self._client_sizes = client_sizes
        self._build = MODEL.bind(
            scenario.model, input_shape=data.input_shape, classes=data.classes, vocabulary=data.vocabulary
        )
        described = self._describe() if is_fork_safe(scenario) or not will_fork else self._describe_in_a_fork()
        if isinstance(described, str):
            raise BadSetting("device" if "device is" in described else "model", described)
        self.spec, self._frozen = described

    @cached_property
    def engine(self) -> Engine:
        engine = self._started[0]
        if self._frozen:
            # A builder with a generator of its own draws other values in each process, and the task pins the first.
            weights = engine.get_parameters()
            if not all(have_same_bytes(weights[name], values) for name, values in self._frozen.items()):
                engine.set_parameters(weights | self._frozen)
        return engine

    @cached_property
    def _started(self) -> tuple[Engine, list[records.Tensor]]:
        seed = int.from_bytes(derive(self._scenario.seed, 0, SERVER, "model"))
        return start_engine(
            self._build,
            self._data,
            self._scenario.device,
            seed,
            self._scenario.clients.batch_size,
            **engine_options(self._scenario),
        )

    def _describe_in_a_fork(self) -> _Description:
        _to_describe.append(self._describe)
        seconds = math.ceil(max(self._scenario.server.round_timeout, LEAST_LIMIT))
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as trial:
            process, described = trial.submit(os.getpid).result(), trial.submit(_describe_last)
            # Second by second, so that a pause of any length counts as one.
            if any(wait([described], 1).done for _ in range(seconds)):
                return described.result()
            os.kill(process, signal.SIGKILL)
        return (
            f"{public_name(self._scenario.model.name)} was not built and tried within {seconds} s. "
            "To give it longer, raise server.round_timeout."
        )

    def _describe(self) -> _Description:
        name = public_name(self._scenario.model.name)
        try:
            engine, tensors = self._started
            if broken := first_non_finite(weights := engine.get_parameters()):
                raise UnfitModel(f"{broken!r} holds NaN or infinity. Register a mask with persistent=False")
            if size_limit(tensors) > records.MAX_MODEL_BYTES:
                raise UnfitModel(f"it is larger than {records.MAX_MODEL_BYTES} bytes")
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
            spec = parse(records.ModelSpec, {"name": name, "tensors": tensors, **scaling})
            return spec, {tensor.name: weights[tensor.name] for tensor in tensors if tensor.frozen_sha256}
        except (UnfitModel, Refusal) as error:
            return f"{name}: {error}"
        except Exception as error:
            return f"building {name} failed: {type(error).__name__}: {error}{install_hint(error)}"


def _describe_last() -> _Description:
    """A fork inherits the learner, which could not be pickled."""
    return _to_describe[-1]()
