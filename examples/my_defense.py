from dataclasses import dataclass

import numpy as np

import fedwitness


@dataclass(frozen=True)
class DropLong(fedwitness.Defense):
    """Leaves out updates that are much longer than the median one."""

    times: float = 2.0
    filters = True

    def before(self, updates, weights, context):
        lengths = np.linalg.norm(updates, axis=1)
        context.reject(lengths > self.times * np.median(lengths))
        return updates
