from dataclasses import dataclass
from statistics import NormalDist

from ..base import CollusionContext
from .vectors import Crafted, Matrix, deviation


@dataclass(frozen=True)
class ALittleIsEnough(Crafted):
    """Colluders send the benign mean minus `z` deviations, in each coordinate.

    By default z is the paper's: the normal quantile of (n - m - s) / (n - m), with s = floor(n/2 + 1) - m, for m
    colluders in a cohort of n. In a small cohort that is near 0, and does nothing.

    Source: Baruch, Baruch and Goldberg, "A Little Is Enough: Circumventing Defenses For Distributed Learning", 2019.
    """

    z: float | None = None

    def craft(self, benign: Matrix, colluders: int, context: CollusionContext) -> Matrix:
        z = paper_z(len(context.cohort), colluders) if self.z is None else self.z
        return benign.mean(axis=0) - z * deviation(benign)  # type: ignore[no-any-return]


def paper_z(cohort: int, colluders: int) -> float:
    supporters, honest = max(1, cohort // 2 + 1 - colluders), cohort - colluders
    return NormalDist().inv_cdf((honest - supporters) / honest) if honest > supporters else 0.0
