"""`fedwitness.run` and its kin."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .auditing.audit import audit
from .errors import InputError
from .runs.folder import PathLike, RunFolder
from .runs.timeline import Timeline
from .scenarios.loading import Plan, Source, load_new_plan
from .simulation.runner import RunResult, resume_run, run_scenario
from .sweeps.sweep import PLAN_FILE, report_sweep, run_sweep, stored_plan


def run(
    scenario: Source,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    ray: str | None = None,
) -> Any:
    """Run a scenario: a file, the name of a bundled one, or a mapping. `overrides` has dotted keys.

    Gives a `RunResult` or, for a sweep, a `SweepResult`. Raises `InputError` before anything is written. A single
    run that fails raises `RunFailed`; a sweep's failures are in its result.
    """
    plan = runnable(load_new_plan(scenario, overrides), ray)
    if plan.axes:
        return run_sweep(plan, out, ray)
    return run_scenario(plan.runs[0][1], plan.origin, out, watch=lambda event: None)


def resume(folder: PathLike, *, ray: str | None = None) -> Any:
    """Go on with a run or a sweep, however it was stopped. Gives a `RunResult` or a `SweepResult`."""
    if is_sweep(folder, ray):
        return run_sweep(stored_plan(folder), folder, ray)
    return resume_run(folder, watch=lambda event: None)


def report(
    run: PathLike,
    out: PathLike | None = None,
    export: PathLike | None = None,
    *,
    checkpoint: PathLike | None = None,
    rules: Sequence[str] = (),
    secret: PathLike | None = None,
) -> Path:
    """Write the page of a run or a sweep, and give its path. `export` is a folder for its plots and tables.

    A run is audited for it, with the other arguments as `audit` takes them.
    """
    page, plots = (None if path is None else Path(path).expanduser() for path in (out, export))
    if page and (page.suffix not in (".html", ".htm") or not page.parent.is_dir()):
        raise InputError(f"cannot write the page to {page}. Name an .html file, in a folder that exists.")
    if is_sweep(run):
        if checkpoint or rules or secret:
            raise InputError(f"{run} is a sweep, whose page shows each run's own audit. Those options are for one run.")
        return report_sweep(Path(run).expanduser(), page, plots)
    from .reporting.run_page import write_run_page

    timeline = Timeline(RunFolder.existing(run))
    return write_run_page(timeline, audit(run, checkpoint, rules=rules, secret=secret, see=timeline.see), page, plots)


def demo(out: PathLike | None = None) -> RunResult:
    result: RunResult = run("demo", out)
    return result


def runnable(plan: Plan, ray: str | None) -> Plan:
    if ray and not plan.axes:
        raise InputError(f"{plan.origin.label}: --ray spreads the runs of a sweep, and this scenario has no sweep")
    return plan


def is_sweep(folder: PathLike, ray: str | None = None) -> bool:
    found = (Path(folder).expanduser() / PLAN_FILE).exists()
    if ray and not found:
        raise InputError(f"--ray spreads the runs of a sweep, and {folder} holds none")
    return found
