from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ..base import Attack, PhaseContext


@dataclass(frozen=True)
class FalseSum(Attack):
    """The server alters, omits or doubles the victims' masked vectors in the sum that it publishes.

    `alter` adds Gaussian noise of the deviation `std` to the mean update, once for each victim. With the `tag` of the
    `false-sum`, the clients' tags do not add up to it. With that of the `true-sum` they do, and the clients open.
    """

    how: Literal["alter", "omit", "double"] = "alter"
    tag: Literal["true-sum", "false-sum"] = "true-sum"
    std: Annotated[float, Field(gt=0, le=2**20)] = 0.05

    def attack_sum(self, sums: dict[str, NDArray[np.uint64]], context: PhaseContext) -> dict[str, NDArray[np.uint64]]:
        total = sums["published"]
        for victim in (client for client in context.asked if client in context.clients):
            vector = context.vector_of(victim)
            total += self._in_place_of(vector, context)
            total -= vector
        return {"published": total, "tagged": sums["tagged"] if self.tag == "true-sum" else total}

    def _in_place_of(self, vector: NDArray[np.uint32], context: PhaseContext) -> NDArray[Any]:
        if self.how != "alter":
            return vector.astype(np.uint64) * (2 if self.how == "double" else 0)
        altered, part = vector.copy(), context.trained
        noise = context.rng.normal(0, self.std / context.unit, len(vector[part]))
        altered[part] += np.rint(noise).astype(np.int64).astype(np.uint32)
        return altered
