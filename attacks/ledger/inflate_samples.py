from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ..base import Attack, Context, NodeContext


@dataclass(frozen=True)
class InflateSamples(Attack):
    """A client claims `factor` times its samples, to weigh more in the average.

    It joins with that claim too, unless `at_join` is off. The contract refuses a record that claims more than the
    join, and a join that claims more than the task allows.
    """

    works_on_sums = True
    factor: Annotated[float, Field(gt=1, le=1e9)] = 4.0
    at_join: bool = True

    def attack_join(self, num_samples: int, context: Context) -> int:
        return round(self.factor * num_samples) if self.at_join else num_samples

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        return fields | {"num_samples": round(self.factor * fields["num_samples"])}
