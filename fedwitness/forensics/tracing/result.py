"""What a trace found. Every share is a change of the margin, in the units of the model's logits."""

import math
from dataclasses import dataclass
from typing import Literal

Sign = Literal["singles-out", "flips-labels", "contradicts-labels"]


@dataclass(frozen=True)
class Contributor:
    """A client or, under secure aggregation, a group of `clients`."""

    node_id: str
    clients: tuple[str, ...]
    #: What its update of each round added to the margin, for the rounds whose rules used it.
    by_round: dict[int, float]
    #: How far it stands out, and by which sign. None if there is nothing to compare it with.
    score: float | None
    sign: Sign | None
    is_accused: bool

    @property
    def share(self) -> float:
        return math.fsum(self.by_round.values())


@dataclass(frozen=True)
class Trace:
    """Each contributor's and each round's share of the mistakes' mean margin, and who stands out."""

    #: In node order. A client whose updates were never used is not among them.
    contributors: tuple[Contributor, ...]
    #: The margin under the first global model, and after each round. Above 0, the wrong class has most of the odds.
    margins: tuple[float, ...]
    #: A score above this accuses.
    bound: float
    #: The rows of the inputs that the final model gets wrong, and the class that it gives each of them.
    rows: tuple[int, ...]
    predicted: tuple[int, ...]
    #: How many reference inputs were used.
    references: int
    #: Whether the contributors are the groups of secure aggregation.
    is_by_group: bool
    notes: tuple[str, ...]

    @property
    def accused(self) -> list[str]:
        return [one.node_id for one in self.contributors if one.is_accused]

    @property
    def contributions(self) -> dict[str, float]:
        return {one.node_id: one.share for one in self.contributors}

    @property
    def by_round(self) -> dict[int, float]:
        """What each round's updates added to the margin. Under momentum, that includes what they added later."""
        numbers = range(1, len(self.margins))
        return {n: math.fsum(one.by_round.get(n, 0.0) for one in self.contributors) for n in numbers}

    @property
    def change(self) -> float:
        """By how much training changed the margin."""
        return self.margins[-1] - self.margins[0]

    @property
    def unaccounted(self) -> float:
        """The part of `change` that is in nobody's share: noise, the server's own doing, and the method's error."""
        return self.change - math.fsum(self.contributions.values())

    @property
    def accounted(self) -> float | None:
        """The sum of all shares over `change`, which is 1 at best. None if the margin did not change."""
        return 1 - self.unaccounted / self.change if self.change else None
