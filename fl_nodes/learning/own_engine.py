"""A user's own learner, behind FADO's five methods."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedwitness.chaincode.records import Tensor

from ..data.samples import Samples
from ..objectives.base import defined_at
from ..randomness import seed_libraries
from ..weights import Weights
from .engine import (
    Correction,
    EngineSetup,
    Hyperparameters,
    Loss,
    Score,
    Trace,
    UnfitModel,
    blaming_the_model,
    describe_tensor,
)
from .validation import require_layout

METHODS = ("get_parameters", "set_parameters", "train", "evaluate")


class OwnEngine:
    """Drives a learner that trains and scores itself. As in FADO, each client gets a new object in each round."""

    def __init__(self, learner: Any, setup: EngineSetup) -> None:
        self._learner = learner
        self._build = setup.build
        self._data = setup.data
        objective, name = setup.objective, type(setup.objective).__name__
        # Its `evaluate` gives a loss and an accuracy, and no outputs from which to work out more.
        own_code = max(defined_at(objective, method) for method in ("loss", "keras_loss", "metrics"))
        if own_code > defined_at(objective, "sample_metrics") or "accuracy" not in objective.directions:
            raise _unsupported(f"the objective {name} cannot be applied to it")
        if objective.metric not in ("accuracy", "loss"):
            raise UnfitModel(
                f"its `evaluate` gives no {objective.metric}. Set objective.metric to accuracy or loss,"
                " or return a PyTorch or Keras model"
            )

    def initialize(self) -> list[Tensor]:
        getattr(self._learner, "initialize", lambda: None)()
        self._is_named = isinstance(self._learner.get_parameters(), Mapping)
        weights = self.get_parameters()
        self._names = list(weights)
        buffers, frozen = self._listed("buffers"), self._listed("frozen")
        self.evaluate(self._data.train[:2])
        self._tensors = [
            describe_tensor(n, w.shape, w.dtype.name, n not in buffers | frozen, w if n in frozen else None)
            for n, w in weights.items()
        ]
        return self._tensors

    def trace(self) -> Trace:
        return Trace()

    def get_parameters(self) -> Weights:
        return {name: values.copy() for name, values in self._arrays().items()}

    def view_parameters(self) -> Weights:
        return self.get_parameters()

    def set_parameters(self, weights: Weights) -> None:
        self._learner = self._build()
        getattr(self._learner, "initialize", lambda: None)()
        copies = {name: weights[name].copy() for name in self._names}
        self._learner.set_parameters(copies if self._is_named else list(copies.values()))

    def require(self, settings: Hyperparameters, *, corrects_gradients: bool, needs_settings: bool = False) -> None:
        if corrects_gradients:
            raise _unsupported("the algorithm cannot correct its gradients")
        for name in "weight_decay", "steps", "augment":
            if getattr(settings, name):
                raise _unsupported(f"clients.{name} cannot be applied to it")
        if needs_settings and "hyperparameters" not in inspect.signature(self._learner.train).parameters:
            raise UnfitModel(
                "the algorithm or clients.schedule relies on the clients' hyperparameters, and its `train` does not"
                " take them. Give it a parameter `hyperparameters`, and follow them"
            )

    def train(
        self,
        samples: Samples,
        settings: Hyperparameters,
        rng: np.random.Generator,
        *,
        correction: Correction | None = None,
        loss: Loss | None = None,
    ) -> Score:
        """Train, and then score the training samples, since the learner's own running figures are unknown."""
        self.require(settings, corrects_gradients=correction is not None)
        if loss:
            raise _unsupported("its loss cannot be replaced")
        if not settings.step_count(len(samples)):
            return Score()
        seed_libraries(rng)
        wanted = inspect.signature(self._learner.train).parameters
        more = {name: value for name, value in (("hyperparameters", settings), ("rng", rng)) if name in wanted}
        with blaming_the_model(f"in training on {len(samples)} sample{'s' * (len(samples) != 1)}"):
            self._learner.train(self._data.inputs(samples), samples.y.copy(), **more)
        require_layout(self._arrays(), self._tensors)  # Before `evaluate`, which may trip over the same fault.
        return self.evaluate(samples)

    def evaluate(self, samples: Samples, threads: int = 1, *, all_metrics: bool = False) -> Score:
        if not len(samples):
            return Score()
        result = self._learner.evaluate(self._data.inputs(samples), samples.y.copy())
        if np.shape(result) != (2,) or not 0 <= result[1] <= 1:
            raise UnfitModel(f"evaluate must return (loss, accuracy from 0 to 1), not {result!r:.80}")
        return Score(accuracy=float(result[1]), loss=float(result[0]))

    def arithmetic(self) -> dict[str, str]:
        return {}

    def module(self) -> Any:
        learner, weights = self._learner, self.get_parameters()
        self.set_parameters(weights)
        private, self._learner = self._learner, learner
        return private

    def gradients(self, samples: Samples, loss: Loss | None = None) -> Weights:
        raise _unsupported("its gradients are unknown")

    def _arrays(self) -> Weights:
        given = self._learner.get_parameters()
        named = given.items() if isinstance(given, Mapping) else enumerate(given)
        return {str(name): np.asarray(values) for name, values in named}

    def _listed(self, attribute: str) -> set[str]:
        """Return the tensors that one of the learner's attributes lists, by name or by place."""
        listed = getattr(self._learner, attribute, ())
        if isinstance(listed, str) or not isinstance(listed, Iterable):
            raise UnfitModel(f"its attribute `{attribute}` must be a list of its arrays' names or places")
        places = {str(place): name for place, name in enumerate(self._names)} | {name: name for name in self._names}
        keys = set(map(str, listed))
        if unknown := keys - places.keys():
            raise UnfitModel(f"its attribute `{attribute}` lists {min(unknown)!r:.80}, which is none of its arrays")
        return {places[key] for key in keys}


def _unsupported(what: str) -> UnfitModel:
    return UnfitModel(f"it is a learner that trains itself, so {what}. Return a torch.nn.Module instead")
