from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataSet, Samples

from ..base import Attack, NodeContext, require_class


@dataclass(frozen=True)
class LabelFlip(Attack):
    """A client trains with the class `source` labelled `target`. With neither, each class y becomes C - 1 - y.

    With only `target`, every class becomes that. With only `source`, it becomes the next class.
    With `swap`, the two classes change places.

    Source: Tolpegin et al., "Data Poisoning Attacks Against Federated Learning Systems", 2020.
    """

    needs_classes = True
    source: Annotated[int, Field(ge=0)] | None = None
    target: Annotated[int, Field(ge=0)] | None = None
    swap: bool = False

    def __post_init__(self) -> None:
        if self.swap and self.source is None:
            raise ValueError("swap needs a source")

    def check(self, data: DataSet) -> None:
        require_class(self.source or 0, data)
        require_class(self.target or 0, data)

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        x, y = samples
        if self.source is None:
            return Samples(x, context.classes - 1 - y if self.target is None else np.full_like(y, self.target))
        target = (self.source + 1) % context.classes if self.target is None else self.target
        others = np.where(y == target, self.source, y) if self.swap else y
        return Samples(x, np.where(y == self.source, target, others))
