from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ..base import CollusionContext
from .search import best_strength
from .vectors import Crafted, Matrix


@dataclass(frozen=True)
class InnerProductManipulation(Crafted):
    """Colluders send the benign mean the wrong way round, times `epsilon`.

    A large epsilon turns a mean backwards; a small one is what Krum takes for the most typical update. With
    `epsilon: best` they search, in each round, for the one that moves the task's aggregate furthest from the benign
    mean, as ByzFL's optimised form does.

    Source: Xie, Koyejo and Gupta, "Fall of Empires: Breaking Byzantine-tolerant SGD by Inner Product
    Manipulation", 2019.
    """

    epsilon: Annotated[float, Field(gt=0)] | Literal["best"] = 10.0

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        mean = benign.mean(axis=0)
        epsilon = best_strength(lambda e: -e * mean, mean, context) if self.epsilon == "best" else self.epsilon
        return -epsilon * mean  # type: ignore[no-any-return]
