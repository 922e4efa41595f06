"""Chooses the engine by what a model's builder returns."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..data.samples import DataSet
from ..objectives.base import Objective
from ..objectives.classification import Classification
from ..randomness import seed_libraries
from .allocator import tune_allocators
from .augmentations import Augmentation
from .engine import LARGEST_TRIAL_BATCH, Engine, EngineSetup, UnfitModel
from .own_engine import METHODS, OwnEngine


def start_engine(
    build: Callable[[], Any],
    data: DataSet,
    device: str,
    seed: int,
    batch_size: int = 2,
    *,
    objective: Objective | None = None,
    own_augmentations: Mapping[str, Augmentation] | None = None,
    may_train_privately: bool = True,
) -> tuple[Engine, list[Tensor]]:
    """Build the model and check it. `batch_size` is that of training: a model may need it, or fit no larger one."""

    def seeded_build() -> Any:
        seed_libraries(np.random.default_rng(seed))
        return build()

    tune_allocators()
    libraries = sys.modules.keys() & {"torch", "keras"}
    model = seeded_build()
    if sys.modules.keys() & {"torch", "keras"} != libraries:  # It imported one only now, too late for the seed.
        model = seeded_build()
    probe_size = max(2, min(batch_size, LARGEST_TRIAL_BATCH))
    objective = objective or Classification()
    setup = EngineSetup(seeded_build, data, objective, device, probe_size, own_augmentations or {}, may_train_privately)
    engine = _engine_for(model, setup)
    del model  # So that an engine that goes on with a copy frees it.
    tensors = engine.initialize()
    if all(tensor.buffer for tensor in tensors):
        raise UnfitModel("it has no parameter to train")
    return engine, tensors


def _engine_for(model: Any, setup: EngineSetup) -> Engine:
    if all(hasattr(model, method) for method in METHODS):
        return OwnEngine(model, setup)
    if "keras" in sys.modules and isinstance(model, sys.modules["keras"].Model):
        from .keras_engine import KerasEngine

        return KerasEngine(model, setup)
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from .torch_engine import TorchEngine

        return TorchEngine(model, setup)
    methods = ", ".join(METHODS)
    raise UnfitModel(
        f"it must return a torch.nn.Module, a Keras model or an object with {methods}; not {type(model).__name__}"
    )
