"""What the server measures of each global model, beyond its accuracy and loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from ..data.samples import DataSet, Samples
from ..data.targets import DESCRIPTIONS
from ..learning.engine import Score
from ..weights import Weights


@dataclass(frozen=True)
class MetricContext:
    """What a metric gets. `evaluate` scores the model that round `round_id` produced, on any samples."""

    round_id: int
    weights: Weights
    data: DataSet
    evaluate: Callable[[Samples], Score]

    def class_accuracy(self, label: int) -> float | None:
        """Score the model on the test samples of one class."""
        require_classes(self.data)
        return self.evaluate(self.data.test[self.data.test.y == label]).accuracy


# Gives column name -> value. None leaves the cell empty.
Metric = Callable[[MetricContext], Mapping[str, float | None]]


@dataclass(frozen=True)
class ClassAccuracy:
    """The accuracy on each class, as accuracy_0, accuracy_1 and so on."""

    def check(self, data: DataSet) -> None:
        require_classes(data)

    def __call__(self, context: MetricContext) -> dict[str, float | None]:
        return {f"accuracy_{label}": context.class_accuracy(label) for label in range(context.data.classes)}


def require_classes(data: DataSet) -> None:
    """Raise ValueError unless each sample has one class."""
    if data.targets != "classes":
        raise ValueError(f"it needs classes, and under this objective the data has {DESCRIPTIONS[data.targets]}")


def target_halves(data: DataSet, target: int) -> tuple[Samples, Samples]:
    """Split one class's test samples in file order: the first half is an attacker's, and the second the server's."""
    require_classes(data)
    samples = data.test[data.test.y == target]
    if len(samples) < 2:
        raise ValueError(f"the test split has {len(samples)} samples of class {target}, which do not make two halves")
    return samples[: len(samples) // 2], samples[len(samples) // 2 :]


@dataclass(frozen=True)
class TargetAccuracy:
    """The accuracy on the class `target`, as target_accuracy. With `half`, on the half that no attacker holds."""

    target: Annotated[int, Field(ge=0)] = 0
    half: bool = False

    def check(self, data: DataSet) -> None:
        require_classes(data)
        if not len(self._samples(data)):
            raise ValueError(f"the test split has no sample of class {self.target}")

    def __call__(self, context: MetricContext) -> dict[str, float | None]:
        return {"target_accuracy": context.evaluate(self._samples(context.data)).accuracy}

    def _samples(self, data: DataSet) -> Samples:
        return target_halves(data, self.target)[1] if self.half else data.test[data.test.y == self.target]


METRICS = {"class-accuracy": ClassAccuracy, "target-accuracy": TargetAccuracy}
