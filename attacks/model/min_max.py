from dataclasses import dataclass

import numpy as np

from fedwitness.fl_nodes.defenses.geometry import squared_distances

from ..base import CollusionContext
from .vectors import Against, Crafted, Matrix, push_against


@dataclass(frozen=True)
class MinMax(Crafted):
    """Colluders push the benign mean as far as it goes while no benign update is further off than any two are.

    With `gradient-std`, the push raises each weight by its benign deviation, as in the authors' code. `std` lowers
    it. The push can also be against the benign `mean`, or its `sign`. Its length is solved for exactly, where the
    paper searches.

    Source: Shejwalkar and Houmansadr, "Manipulating the Byzantine", 2021.
    """

    against: Against = "gradient-std"

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        mean: Matrix = benign.mean(axis=0)
        if not (push := push_against(self.against, benign)).any():
            return mean
        # For each benign row b, |mean + length * push - b|^2 <= limit is a quadratic in the length.
        offsets = mean - benign
        slack = squared_distances(benign).max() - np.square(offsets).sum(axis=1)
        along, square = offsets @ push, push @ push
        length = ((np.sqrt(along**2 + square * np.maximum(slack, 0)) - along) / square).min()
        return np.asarray(mean + length * push)
