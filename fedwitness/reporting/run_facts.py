"""The figures and the settings that a run's page lists."""

import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from fedwitness.chaincode import records

from ..errors import FedwitnessError
from ..runs.results import Summary, first_few, format_number
from ..runs.secure_rounds import describe_rounding, describe_terms
from ..runs.timeline import Timeline
from ..settings.yaml_text import read_yaml_file
from .figures import Figures
from .metric_names import is_classifier_metric, is_of_a_class, listed_settings


def model_figures(timeline: Timeline, figures: Figures) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """Format the main figures, a classifier's further ones, and the accuracy on each class. Unknown ones are dashes."""
    main, further, classes = dict[str, str](), dict[str, str](), dict[str, str]()
    when = "" if figures.round_id == timeline.closed else f" in round {figures.round_id}"
    for name, value in figures.last.items():
        shown = format_number(value) if isinstance(value, int | float) and math.isfinite(value) else "-"
        is_further = is_classifier_metric(name, figures.last) and name != timeline.task.metric
        (further if is_further else classes if is_of_a_class(name) else main)[name + when] = shown
    if figures.privacy:
        epsilon = figures.privacy.get("epsilon")
        main["ε"] = f"{epsilon:.4f}" if isinstance(epsilon, int | float) else "-"
    return main, further, classes


def task_facts(timeline: Timeline, summary: Summary | None, rounding_error: float) -> dict[str, str]:
    """Return the task's settings as text, by their labels."""
    if not timeline.tasks:
        return {}
    task, start = timeline.task, timeline.task.start_from
    last = next((one.closing_record for one in reversed(timeline.rounds) if one.closing_record), None)
    facts = {
        "Task": f"{task.task_id}, {'finished' if task.task_id in timeline.finished else 'not finished'}",
        "Repairs": task.repairs and f"round {task.repairs.round_id} of {task.repairs.task_id}: {task.repairs.reason}",
        "Model": task.model.name,
        "Started from": start and f"{start.name} ({start.sha256[:12]})",
        "Objective": _described(task.objective, "classification"),
        "Algorithm": _described(task.algorithm, "fedavg"),
        "Server optimiser": f"{_described(task.server_optimizer, 'sgd')}, learning rate {task.server_learning_rate:g}",
        "Schedule": _described(task.schedule, "constant"),
        "Clients": f"{len(task.members):,}, of which {min(task.cohort_rule.size, len(task.members)):,} in a round",
        "Availability": _availability(timeline.folder.scenario, changed_at(timeline.folder.scenario)),
        "Rules": ", ".join(rule.name for rule in (*task.defenses, task.aggregator)),
        "Secure aggregation": task.secure and describe_terms(task.secure.model_dump()),
        "Rounding error": rounding_error and describe_rounding(rounding_error),
        "Training" + " in the last round" * bool(task.schedule): last and listed_settings(last.record.hyperparameters),
        "Follows": task.follows and task.follows.task_id,
        "Withdrawn": task.follows and first_few(task.follows.withdrawn),
        "Continues": not task.repairs and task.parent and _continued(task.parent),
        "Last model": last and last.record.sha256,
        "Ledger": summary and summary.ledger,
    }
    return {name: str(value) for name, value in facts.items() if value}


def changed_at(path: Path) -> int | None:
    """Return when a file was last written, or None if there is none."""
    return path.stat().st_mtime_ns if path.exists() else None


def _continued(parent: records.Parent) -> str:
    return (
        f"{parent.task_id}, {f'after round {parent.round_id - 1}' if parent.round_id > 1 else 'from its first model'}"
    )


@lru_cache(64)  # A live page asks in every round, and YAML is slow to read.
def _availability(scenario: Path, version: int | None) -> str | None:
    """Read `clients.availability` from the folder's scenario, since the ledger does not have it."""
    with suppress(FedwitnessError, OSError, LookupError, TypeError):
        if (chance := read_yaml_file(scenario)["clients"]["availability"]) < 1:
            return f"{chance:g}, by scenario.yaml"
    return None


def _described(rule: records.Rule | None, default: str) -> str:
    if rule is None:
        return default
    return f"{rule.name} ({listed_settings(rule.parameters)})" if rule.parameters else rule.name
