"""Hides a model's frozen and tied tensors, so that a round handles only the tensors that its task lists."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..weights import Weights, with_tied
from .engine import Engine, UnfitModel
from .validation import have_same_bytes, require_unchanged


class TaskEngine:
    """Wraps an engine, whose weights are the whole model. Its other methods and attributes are passed through.

    `frozen` holds the values of the frozen tensors. `tied` maps each further name of a tensor to its first.
    """

    def __init__(self, engine: Engine, frozen: Weights, tied: Mapping[str, str]) -> None:
        self._engine = engine
        self._frozen = frozen
        self._tied = tied

    def get_parameters(self) -> Weights:
        """Copy the task's tensors. Raises `UnfitModel` if training has changed a frozen tensor or broken a tie."""
        listed = self._listed(self._engine.get_parameters())
        return {name: np.require(values, requirements="W") for name, values in listed.items()}

    def view_parameters(self) -> Weights:
        return self._listed(self._engine.view_parameters())

    def set_parameters(self, weights: Weights) -> None:
        self._engine.set_parameters(self.whole_model(weights))

    def whole_model(self, weights: Weights) -> Weights:
        """Add the frozen tensors and the tied names to the task's tensors. Nothing is copied."""
        return with_tied(weights | self._frozen, self._tied)

    def _listed(self, whole: Weights) -> Weights:
        for name, values in self._frozen.items():
            require_unchanged(name, whole.get(name), values)
        for name, first in self._tied.items():
            if not (name in whole and first in whole and have_same_bytes(whole[name], whole[first])):
                raise UnfitModel(f"after training, {name!r} is no longer tied to {first!r}")
        return {name: values for name, values in whole.items() if name not in self._frozen and name not in self._tied}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._engine, name)
