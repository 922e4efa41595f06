from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ..base import CollusionContext
from .vectors import Crafted, Matrix


@dataclass(frozen=True)
class InnerProductManipulation(Crafted):
    """Colluders send the benign mean the wrong way round, times `epsilon`.

    A large epsilon turns a mean backwards; a small one is what Krum takes for the most typical update.

    Source: Xie, Koyejo and Gupta, "Fall of Empires: Breaking Byzantine-tolerant SGD by Inner Product
    Manipulation", 2019.
    """

    epsilon: Annotated[float, Field(gt=0)] = 10.0

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        return -self.epsilon * benign.mean(axis=0)  # type: ignore[no-any-return]
