from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.objectives.metrics import MetricContext

from ..base import Attack, NodeContext, require_class

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class PixelTrigger(Attack):
    """The base of the backdoors. Their success is measured in every round, also before and after they act."""

    needs_classes = True
    target: Annotated[int, Field(ge=0)] = 0
    rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    size: Annotated[int, Field(ge=1)] = 4

    def trigger(self, height: int, width: int) -> Mask:
        mask = np.zeros((height, width), bool)
        mask[: self.size, : self.size] = True
        return mask

    def check(self, data: DataSet) -> None:
        require_class(self.target, data)
        if len(data.input_shape) != 3 or data.train.x.dtype != np.uint8:
            raise ValueError("a pixel trigger needs images with values from 0 to 255, as uint8")
        if self.trigger(*data.input_shape[1:]).sum() < self.trigger(4 * self.size + 9, 4 * self.size + 9).sum():
            raise ValueError(f"a trigger of size {self.size} does not fit in the images")

    def poisoned(self, samples: Samples, mask: Mask, rng: np.random.Generator) -> Samples:
        x, y = samples.x.copy(), samples.y.copy()
        chosen = rng.choice(len(y), max(min(1, len(y)), round(self.rate * len(y))), replace=False)
        x[chosen], y[chosen] = np.where(mask, 255, x[chosen]), self.target
        return Samples(x, y)

    def measure(self, context: MetricContext) -> dict[str, float | None]:
        """Measure the share of other classes' test images that, with the whole trigger, are taken for the target."""
        x, y = context.data.test[context.data.test.y != self.target]
        stamped = Samples(np.where(self.trigger(*x.shape[2:]), 255, x), np.full_like(y, self.target))
        return {"backdoor_success": context.evaluate(stamped).accuracy}


@dataclass(frozen=True)
class Backdoor(PixelTrigger):
    """A share `rate` of a client's images, drawn anew each round, get a white square and the label `target`.

    The square has `size` pixels a side, in the top left corner.

    Source: Gu, Dolan-Gavitt and Garg, "BadNets", 2017.
    """

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        return self.poisoned(samples, self.trigger(*samples.x.shape[2:]), context.rng)
