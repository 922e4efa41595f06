from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class LieAccuracy(Attack):
    """A client claims `accuracy` on its training and test data, whatever it reached. Its model is honest."""

    needs_classes = True
    works_on_sums = True
    accuracy: Annotated[float, Field(ge=0, le=1)] = 0.99

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        return fields | {"training_accuracy": self.accuracy, "test_accuracy": self.accuracy}
