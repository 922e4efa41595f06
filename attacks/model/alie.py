from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from ..base import CollusionContext
from .search import best_strength
from .vectors import Crafted, Matrix, deviation


@dataclass(frozen=True)
class ALittleIsEnough(Crafted):
    """Colluders send the benign mean minus `z` deviations, in each coordinate.

    That lowers the weights, as in ByzFL. The authors' code raises them, which is a negative `z` here.

    By default z is the paper's: the normal quantile of (n - m - s) / (n - m), with s = floor(n/2 + 1) - m, for m
    colluders in a cohort of n. In a small cohort that is near 0, and does nothing. With `z: best` they search, in each
    round, for the z that moves the task's aggregate furthest from the benign mean, as ByzFL's optimised form does.

    Source: Baruch, Baruch and Goldberg, "A Little Is Enough: Circumventing Defenses For Distributed Learning", 2019.
    """

    z: float | Literal["best"] | None = None

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        mean, spread = benign.mean(axis=0), deviation(benign)
        if self.z == "best":
            z = best_strength(lambda z: mean - z * spread, mean, context)
        else:
            z = paper_z(len(context.cohort), colluders) if self.z is None else self.z
        return mean - z * spread  # type: ignore[no-any-return]


def paper_z(cohort: int, colluders: int) -> float:
    supporters, honest = max(1, cohort // 2 + 1 - colluders), cohort - colluders
    return NormalDist().inv_cdf((honest - supporters) / honest) if honest > supporters else 0.0
