from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class ForgeFigures(Attack):
    """A client hides the share `hide` of its errors, and lowers its loss to match. Its model is honest.

    It is `lie-accuracy` without the slips that the audit finds: the training accuracy stays a whole number of samples,
    and the loss for each error stays what it was.
    """

    needs_classes = True
    works_on_sums = True
    hide: Annotated[float, Field(gt=0, lt=1)] = 0.5

    def attack_record(self, fields: dict[str, Any], context: NodeContext) -> dict[str, Any]:
        kept, count, forged = 1 - self.hide, fields["num_samples"], {}
        if (accuracy := fields["training_accuracy"]) is not None:
            forged["training_accuracy"] = (count - round(kept * (1 - accuracy) * count)) / count
        if (accuracy := fields["test_accuracy"]) is not None:
            forged["test_accuracy"] = 1 - kept * (1 - accuracy)
        if (loss := fields["training_loss"]) is not None:
            forged["training_loss"] = kept * loss
        return fields | forged
