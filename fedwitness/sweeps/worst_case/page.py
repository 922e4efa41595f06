"""The page of a worst case: its tables and heat maps."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...reporting.heat_map import HeatMap, Square
from ...reporting.metric_names import with_direction
from ...reporting.plots import export_plots
from ...reporting.sweep_page import run_list_values
from ..tables import Labels, Row
from .figures import DIVERGED, FAILED, SUCCESS, Cell, Figure, Figures
from .study import Study
from .tables import attack_tables, figure_text, left_out_tables, problem_tables, terms, worst_tables


def study_values(
    folder: Path, labels: Labels, rows: list[Row], study: Study, linked: Collection[str], export: Path | None = None
) -> dict[str, Any]:
    """Return the arguments of `pages.write_page`. With `export`, write the heat maps there."""
    figures = Figures(folder, study, labels, rows)
    plots = heat_maps(figures)
    if export:
        export_plots(plots, export)
    return run_list_values(folder, list(labels), rows, linked) | {
        "template": "worst_case.html",
        "plots": plots,
        "shows_audits": study.keeps_runs,
        "study": study,
        "problems": len(figures.problems),
        "worst_tables": worst_tables(figures),
        "gap_tables": [*left_out_tables(study), *problem_tables(figures)],
        "attack_tables": attack_tables(figures),
    }


def heat_maps(figures: Figures) -> list[HeatMap]:
    """Return the maps of the worst cases, by rule and skew, and then each skew's maps, by attack and rule."""
    study, labels = figures.study, figures.labels
    rules, skews, metric = labels["rule"], labels["skew"], study.metric
    means = [cell.score.mean for cell in figures.cells.values() if cell.score.mean is not None]
    scores: dict[str, Any] = {
        "quantity": with_direction(metric, study.higher_is_better),
        "limits": (min(means, default=0), max(means, default=1)),
        "higher_is_better": study.higher_is_better,
    }
    successes: dict[str, Any] = {"quantity": "backdoor success", "limits": (0, 1), "higher_is_better": False}
    by_skew: dict[str, Any] = {"down": ("rule", rules), "across": ("skew", skews)}
    worst = [[figures.worst[rule, skew] for skew in skews] for rule in rules]

    squares = [
        [_worst_square(w.attacked, w.attacked.score, "no attack", w.clean, metric) for w in row] for row in worst
    ]
    maps = [HeatMap("worst", f"Worst {metric} {terms(figures)}", squares, **by_skew, **scores)]
    if figures.backdoors:
        cells = [[one.backdoored for one in row] for row in worst]
        squares = [[_worst_square(c, c.success, "no attacker", c.floor, SUCCESS) for c in row if c] for row in cells]
        title = f"Highest backdoor success {terms(figures)}"
        maps.append(HeatMap("worst-backdoor", title, squares, **by_skew, **successes))
    for number, skew in enumerate(skews, 1):
        for name, attacks, column, scale in (
            ("score", labels["attack"], metric, scores),
            ("success", figures.backdoors, SUCCESS, successes),
        ):
            grid = [[getattr(figures.cells[rule, skew, attack], name) for rule in rules] for attack in attacks]
            squares = [[_square(one, column) for one in row] for row in grid]
            title = f"Mean {scale['quantity']} under each attack, for {skew}"
            sides: dict[str, Any] = {"down": ("attack", attacks), "across": ("rule", rules)}
            maps += [HeatMap(f"{name}-by-attack-{number}", title, squares, **sides, **scale)] * bool(attacks)
    return maps


def _square(figure: Figure, metric: str, notes: tuple[str, ...] = ()) -> Square:
    text = figure_text(figure, metric, with_spread=bool(notes))
    return Square(figure.mean, text, notes, is_bad=figure.state in (DIVERGED, FAILED))


def _worst_square(cell: Cell, figure: Figure | None, beside: str, other: Figure | None, metric: str) -> Square:
    assert figure
    return _square(figure, metric, (cell.attack, f"{beside}: {figure_text(other, metric, with_spread=False)}"))
