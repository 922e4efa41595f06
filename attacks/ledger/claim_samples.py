from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ..base import Attack, Context, NodeContext


@dataclass(frozen=True)
class ClaimSamples(Attack):
    """A client joins with about `factor` times its samples, and claims training accuracies that fit that count.

    It is `inflate-samples` without the slip that the audit finds. List it beside the attack that is to weigh more.
    """

    works_on_sums = True
    factor: Annotated[float, Field(gt=1, le=1e9)] = 8.0

    def attack_join(self, num_samples: int, context: Context) -> int:
        return self._claimed(num_samples)

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        claimed, accuracy = self._claimed(fields["num_samples"]), fields["training_accuracy"]
        fitting = accuracy and round(accuracy * claimed) / claimed
        return fields | {"num_samples": claimed, "training_accuracy": fitting}

    def _claimed(self, held: int) -> int:
        return round(self.factor * held) + 1  # A whole multiple would show in every accuracy.
