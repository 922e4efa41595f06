"""`fedwitness.run` and its kin."""

from collections.abc import Mapping
from typing import Any

from .errors import InputError
from .run_folder import PathLike
from .running.runner import RunResult, run_scenario
from .scenarios.loading import Plan, Source, load_plan
from .sweeps.sweep import SweepResult, run_sweep, stored_plan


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
    plan = runnable(load_plan(scenario, overrides), ray)
    if plan.axes:
        return run_sweep(plan, out, ray)
    return run_scenario(plan.runs[0][1], plan.origin, out, watch=lambda event: None)


def resume(folder: PathLike, *, ray: str | None = None) -> SweepResult:
    """Go on with a sweep: the runs that are complete are kept."""
    return run_sweep(stored_plan(folder), folder, ray)


def demo(out: PathLike | None = None) -> RunResult:
    result: RunResult = run("demo", out)
    return result


def runnable(plan: Plan, ray: str | None) -> Plan:
    if ray and not plan.axes:
        raise InputError(f"{plan.origin.label}: --ray spreads the runs of a sweep, and this scenario has no sweep")
    return plan
