from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..base import Attack, PhaseContext


@dataclass(frozen=True)
class JunkVector(Attack):
    """A client masks random numbers in place of its update, and follows the protocol otherwise.

    Whatever its weight, they move each value of the mean by up to `spread` times `secure_aggregation.clip`. At 2 they
    fill all 32 bits, and no honest clients could have made the sum. Below 1, the sum passes that check.
    """

    spread: Annotated[float, Field(ge=1e-9, le=2)] = 2.0

    def attack_vector(self, vector: NDArray[np.uint32], context: PhaseContext) -> NDArray[np.uint32]:
        bound = round(self.spread * 2**30)
        vector[context.trained] = context.rng.integers(-bound, bound, len(vector[context.trained])).astype(np.uint32)
        return vector
