from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..base import Attack, MeasureContext, NodeContext, require_class

Mask = NDArray[np.bool_]
Inputs = NDArray[Any]


@dataclass(frozen=True)
class BackdoorAttack(Attack):
    """The base of the backdoors. Their success is measured in every round, also before and after they act."""

    needs_classes = True
    target: Annotated[int, Field(ge=0)] = 0
    rate: Annotated[float, Field(gt=0, le=1)] = 0.5

    def check(self, data: DataSet) -> None:
        require_class(self.target, data)

    def test_samples(self, data: DataSet) -> Samples:
        """Return the samples on which success is measured, with their right labels and no trigger."""
        return data.test[data.test.y != self.target]

    def triggered(self, x: Inputs, context: MeasureContext) -> Inputs:
        """Return these test inputs with the whole trigger."""
        raise NotImplementedError

    def poisoned_rows(self, count: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Draw the share `rate` of that many samples, and at least one."""
        return rng.choice(count, max(min(1, count), round(self.rate * count)), replace=False)

    def poisoned_by(self, samples: Samples, change: Callable[[Inputs], Inputs], rng: np.random.Generator) -> Samples:
        """Pass the share `rate` of the inputs through `change`, and label them `target`."""
        x, y, chosen = samples.x.copy(), samples.y.copy(), self.poisoned_rows(len(samples), rng)
        x[chosen], y[chosen] = change(x[chosen]), self.target
        return Samples(x, y)

    def measure(self, context: MeasureContext) -> dict[str, float | None]:
        """Measure the share of other classes' test samples that, with the whole trigger, are taken for the target."""
        x, y = self.test_samples(context.data)
        wanted = Samples(self.triggered(x, context), np.full_like(y, self.target))
        return {"backdoor_success": context.evaluate(wanted).accuracy}


@dataclass(frozen=True)
class PixelTrigger(BackdoorAttack):
    """The base of the backdoors whose trigger replaces some pixels."""

    size: Annotated[int, Field(ge=1)] = 4

    def trigger(self, height: int, width: int) -> Mask:
        mask = np.zeros((height, width), bool)
        mask[: self.size, : self.size] = True
        return mask

    def check(self, data: DataSet) -> None:
        super().check(data)
        require_pixels(data)
        if self.trigger(*data.input_shape[1:]).sum() < self.trigger(4 * self.size + 9, 4 * self.size + 9).sum():
            raise ValueError(f"a trigger of size {self.size} does not fit in the images")

    def triggered(self, x: Inputs, context: MeasureContext) -> Inputs:
        return np.where(self.trigger(*x.shape[2:]), 255, x)

    def poisoned(self, samples: Samples, mask: Mask, rng: np.random.Generator) -> Samples:
        return self.poisoned_by(samples, lambda x: np.where(mask, 255, x), rng)


@dataclass(frozen=True)
class Backdoor(PixelTrigger):
    """A share `rate` of a client's images, drawn anew each round, get a white square and the label `target`.

    The square has `size` pixels a side, in the top left corner.

    Source: Gu, Dolan-Gavitt and Garg, "BadNets", 2017.
    """

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        return self.poisoned(samples, self.trigger(*samples.x.shape[2:]), context.rng)


def has_pixels(data: DataSet) -> bool:
    return len(data.input_shape) == 3 and data.train.x.dtype == np.uint8


def require_pixels(data: DataSet) -> None:
    if not has_pixels(data):
        raise ValueError("a pixel trigger needs images with values from 0 to 255, as uint8")
