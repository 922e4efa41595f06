"""Makes the matrix's runs, and reads their figures."""

import hashlib
import json
import shutil
from pathlib import Path

import fedwitness
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import Summary, read_metrics, read_summary
from fedwitness.scenarios.schema import Server

from .rows import Scenario

_TIMEOUTS = ("fetch_timeout", "round_timeout")


def folder_of(scenario: Scenario, out: Path) -> Path:
    """Name a run after its scenario, so that a changed row is run again."""
    names = "+".join(attack["name"] for attack in scenario.get("attacks", [])) or "clean"
    return out / f"{names}-{hashlib.sha256(json.dumps(scenario, sort_keys=True).encode()).hexdigest()[:8]}"


def run(scenario: Scenario, folder: Path) -> Path:
    """Run the scenario, unless the folder holds it. After a timeout that no attack caused, try with longer ones."""
    server = scenario.get("server", {})
    for factor in 1, 3, 9:
        if not _counts(folder):
            shutil.rmtree(folder, ignore_errors=True)
            timeouts = {key: factor * server.get(key, Server.model_fields[key].default) for key in _TIMEOUTS}
            fedwitness.run(scenario | {"server": server | timeouts}, folder)
    if not _counts(folder):
        raise fedwitness.RunFailed(f"{folder} does not count: {' '.join(summary(folder).warnings)}")
    return folder


def _counts(folder: Path) -> bool:
    found = read_summary(RunFolder(folder))
    return bool(found and found.status == "completed" and not any("no attack caused" in w for w in found.warnings))


def summary(folder: Path) -> Summary:
    return Summary.model_validate_json(RunFolder(folder).summary.read_bytes())


def metrics(folder: Path) -> list[dict[str, float]]:
    """Return the cells of each round that are not empty."""
    rows = read_metrics(RunFolder(folder)).values()
    return [{name: cell for name, cell in row.items() if cell is not None} for row in rows]


def class_accuracies(folder: Path) -> dict[int, float]:
    last = metrics(folder)[-1]
    return {int(name.removeprefix("accuracy_")): cell for name, cell in last.items() if name.startswith("accuracy_")}
