from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..base import CollusionContext
from .vectors import Against, Crafted, Matrix, push_against


@dataclass(frozen=True)
class MinSum(Crafted):
    """Colluders push the benign mean until its squared distances to the benign updates add up to as much as theirs.

    The `bound` is the least such sum of any benign update, as in the authors' code, or the greatest, as in their
    paper. `against` is as for `min-max`. The push's length is solved for exactly, where the authors search.

    Source: Shejwalkar and Houmansadr, "Manipulating the Byzantine", 2021.
    """

    against: Against = "gradient-std"
    bound: Literal["least", "greatest"] = "least"

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        mean: Matrix = benign.mean(axis=0)
        if not (push := push_against(self.against, benign)).any():
            return mean
        # A point's sum is the mean's own, plus the number of updates times its squared distance from the mean.
        radii = np.linalg.norm(benign - mean, axis=1)
        return np.asarray(mean + (radii.min() if self.bound == "least" else radii.max()) / np.linalg.norm(push) * push)
