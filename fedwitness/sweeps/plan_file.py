"""Writes and reads sweep.yaml, the plan that a sweep keeps in its folder."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..runs.folder import replacing
from ..settings.yaml_text import read_own_yaml, write_yaml
from .worst_case.study import Study

PLAN_FILE = "sweep.yaml"
# A worst case has a format of its own, so an earlier release does not resume it as a plain sweep.
FORMAT, STUDY_FORMAT = 1, 2


@dataclass(frozen=True)
class StoredPlan:
    """`runs` holds each run's scenario, by the name of its folder. Only a worst case has a `study`."""

    axes: dict[str, list[Any]]
    runs: dict[str, Any]
    study: Study | None


def write_plan(file: Path, plan: StoredPlan) -> None:
    values = {"format": FORMAT, "axes": plan.axes, "runs": plan.runs}
    if plan.study:
        values |= {"format": STUDY_FORMAT, "worst_case": plan.study.model_dump(), **_factored(plan.runs)}
    with replacing(file) as draft:
        draft.write_text(write_yaml(values), encoding="utf-8")


def read_plan(file: Path) -> StoredPlan:
    """Read a plan, which the caller must not change. It runs none of the code that the plan names."""
    if not file.is_file():
        raise InputError(f"{file.parent} holds no sweep")
    with suppress(Exception):
        if plan := _parsed(file, file.read_bytes()):
            return plan
    raise InputError(f"{file} is damaged, or is of a later format than {STUDY_FORMAT}")


@lru_cache(maxsize=1)  # A live page reads the plan again whenever a run begins or ends.
def _parsed(file: Path, content: bytes) -> StoredPlan | None:
    stored = read_own_yaml(file)
    if stored["format"] == STUDY_FORMAT:
        runs = {name: stored["shared"] | own for name, own in stored["runs"].items()}
        return StoredPlan(dict(stored["axes"]), runs, Study.model_validate(stored["worst_case"]))
    return StoredPlan(dict(stored["axes"]), dict(stored["runs"]), None) if stored["format"] == FORMAT else None


def _factored(runs: dict[str, Any]) -> dict[str, Any]:
    """Store once the keys that all runs share, and equal values as aliases. Whole, they would take a minute to read."""
    first, seen = next(iter(runs.values())), dict[str, Any]()
    shared = {key: value for key, value in first.items() if all(run[key] == value for run in runs.values())}
    own = {
        name: {key: seen.setdefault(repr(value), value) for key, value in run.items() if key not in shared}
        for name, run in runs.items()
    }
    return {"shared": shared, "runs": own}
