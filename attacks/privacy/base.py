"""What an attack on privacy is, and what it is scored against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.weights import Weights

from ..base import Attack
from .model import ObservedModel
from .observation import Observation, Observer, Records


@dataclass(frozen=True)
class RealData:
    """The victims' real data. Only `score` is given it."""

    #: What the victims trained on.
    trained: Records
    #: The victims' test samples, which nobody trained on.
    held_out: Records
    #: Weights for `held_out` that give it the same mix of clients and classes as `trained`.
    held_out_weights: NDArray[np.float64]
    #: The mean input of the whole training split.
    mean_input: NDArray[np.float64]
    #: For each of the observation's `candidates`: whether it was trained on, and a number for its client and class.
    was_trained_on: NDArray[np.bool_]
    candidate_groups: NDArray[np.int64]
    #: For each attacked round: the sets of clients whose updates were averaged, with each client's weight.
    sums: Mapping[int, Sequence[Mapping[str, float]]]
    #: (client, round) -> the update that the client made
    update: Callable[[str, int], Weights]
    #: The same as it entered the mean, which under `server-dp` is after clipping.
    averaged_update: Callable[[str, int], Weights]


@dataclass(frozen=True)
class PrivacyScore:
    """An attack's result. `control` is what `value` would be if nothing had leaked. None means not measurable."""

    value: float | None
    control: float | None
    #: One sentence on what the figures rest on.
    detail: str = ""
    #: For the report: (a recovered input, the real one), as the model takes them.
    examples: Sequence[tuple[NDArray[Any], NDArray[Any]]] = ()


@dataclass(frozen=True, kw_only=True)
class PrivacyAttack(Attack):
    """The base of the attacks that run after training and change nothing. Define `infer` and `score`."""

    observer: Observer = "server"
    #: For the observer `member`: which client it is. By default, the first.
    member: str | None = None
    #: For the observer `auditor`: whether its evidence was written with `--with-local-models`.
    with_local_models: bool = False

    #: What a score's `value` and `control` are, for the report.
    metric: ClassVar[str] = "score"
    control: ClassVar[str] = "control"
    #: The observation holds `candidates`, to be told apart.
    needs_candidates: ClassVar[bool] = False
    #: `score` calls the truth's `update`.
    needs_real_updates: ClassVar[bool] = False

    def check_model(self, model: ObservedModel) -> None:
        """Before training, with the first model loaded: raise ValueError if the attack cannot work on it."""

    def infer(self, observation: Observation) -> Any:
        """Run the attack, and return its guess in any form that `score` reads."""
        raise NotImplementedError

    def score(self, guess: Any, truth: RealData) -> PrivacyScore:
        """Compare the guess with the truth."""
        raise NotImplementedError


def require_continuous_inputs(data: DataSet) -> None:
    if data.vocabulary:
        raise ValueError("it recovers images or features, and this data is text")
