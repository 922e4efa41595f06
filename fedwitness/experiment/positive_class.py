"""Names the class that a run's F1, sensitivity and specificity are about."""

from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.objectives.classification import Classification

from ..errors import BadSetting
from ..scenarios.schema import Scenario
from .training import objective_of


def positive_class_of(scenario: Scenario, data: DataSet) -> str | None:
    """Return its label, or None unless there are two classes. Raises `BadSetting` if the data has no such class."""
    objective = objective_of(scenario)
    try:
        return objective.positive_label(data) if isinstance(objective, Classification) else None
    except ValueError as error:
        raise BadSetting("objective", str(error)) from None
