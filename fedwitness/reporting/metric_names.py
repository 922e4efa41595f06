"""How the pages, the tables and the terminal name and order metrics and settings."""

from collections.abc import Container, Mapping

# Every classifier has these, so they are shown together, and less prominently than what a scenario asks for.
CLASSIFIER_METRICS = ("auc", "f1", "sensitivity", "specificity")


def is_classifier_metric(column: str, columns: Container[str]) -> bool:
    """Whether a column is one of those. If a user's metric has the name, the built-in one is `objective_NAME`."""
    return column.removeprefix("objective_") in CLASSIFIER_METRICS and f"objective_{column}" not in columns


def is_of_a_class(column: str) -> bool:
    """Whether a column holds the accuracy on one class."""
    return column.startswith("accuracy_") and column.removeprefix("accuracy_").isdecimal()


def with_direction(metric: str, higher_is_better: bool) -> str:
    """Return a metric's title, which says if less of it is better."""
    return metric if higher_is_better else f"{metric} (lower is better)"


def with_positive(title: str, positive_class: str | None) -> str:
    """Return the title of a classifier's metrics, which names the positive class if there is one."""
    return title if positive_class is None else f"{title} (positive class: {positive_class})"


def listed_settings(settings: Mapping[str, object]) -> str:
    """Return hyperparameters or a rule's parameters as one line, with floats cut to six digits."""

    def shown(value: object) -> str:
        if isinstance(value, list):
            return " + ".join(map(shown, value)) or "none"
        return str(float(f"{value:.6g}") if isinstance(value, float) else value)

    return ", ".join(f"{name} {shown(value)}" for name, value in settings.items())


def own_metric_first(metric: str, figures: Mapping[str, float | None]) -> dict[str, float | None]:
    """Order a model's figures for display. An accuracy that the objective does not have is left out."""
    others = {name: value for name, value in figures.items() if name != "accuracy" or value is not None}
    return {metric: figures.get(metric)} | others
