from dataclasses import dataclass

import numpy as np

import fedwitness


@dataclass(frozen=True)
class WithMomentum(fedwitness.Aggregator):
    """The weighted mean, plus a share of the last round's step."""

    momentum: float = 0.3

    def __call__(self, updates, weights, context):
        step = np.average(updates, axis=0, weights=weights) + self.momentum * context.state.get("step", 0)
        context.state["step"] = step
        return step
