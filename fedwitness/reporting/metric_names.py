"""How the pages, the tables and the terminal name and order metrics."""

from collections.abc import Mapping

# Every classifier has these, so they are shown together, and less prominently than what a scenario asks for.
CLASSIFIER_METRICS = ("auc", "f1", "sensitivity", "specificity")


def with_direction(metric: str, higher_is_better: bool) -> str:
    """Return a metric's title, which says if less of it is better."""
    return metric if higher_is_better else f"{metric} (lower is better)"


def own_metric_first(metric: str, figures: Mapping[str, float | None]) -> dict[str, float | None]:
    """Order a model's figures for display. An accuracy that the objective does not have is left out."""
    others = {name: value for name, value in figures.items() if name != "accuracy" or value is not None}
    return {metric: figures.get(metric)} | others
