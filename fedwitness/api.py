"""The Python functions `run`, `resume`, `audit`, `report` and `demo`.

Each imports what it needs when it is called, so that an audit does not load the simulation.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import BadSetting, InputError
from .runs.folder import PathLike, RunFolder
from .settings.groups import PlugIn

if TYPE_CHECKING:
    from .auditing.findings import AuditReport
    from .runs.entries import Entry
    from .scenarios.loading import Plan, Source
    from .simulation.run_result import RunResult


def run(
    scenario: "Source",
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    ray: str | None = None,
) -> Any:
    """Run a scenario: a file, the name of a bundled one, or a mapping. `overrides` has dotted keys.

    Wherever a mapping or an override names a plug-in, it may hold the class, function, module or instance itself.

    Returns a `RunResult` or, for a sweep, a `SweepResult`. Raises `InputError` before anything is written. A single
    run that fails raises `RunFailed`; a sweep's failures are in its result.
    """
    from .scenarios.loading import load_new_plan
    from .simulation.kept_server import reused_imports
    from .simulation.runner import run_scenario
    from .sweeps.sweep import run_sweep

    plan = runnable(load_new_plan(scenario, overrides), ray)
    if plan.axes:
        return run_sweep(plan, out, ray)
    with reused_imports():
        return run_scenario(plan.runs[0][1], plan.origin, out, watch=lambda event: None)


def resume(folder: PathLike, *, ray: str | None = None) -> Any:
    """Continue a run or a sweep, however it was stopped. Returns a `RunResult` or a `SweepResult`."""
    from .simulation.kept_server import reused_imports
    from .simulation.runner import resume_run
    from .sweeps.sweep import run_sweep, stored_plan

    if is_sweep(folder, ray):
        return run_sweep(stored_plan(folder), folder, ray)
    with reused_imports():
        return resume_run(folder, watch=lambda event: None)


def audit(
    run: PathLike | None = None,
    checkpoint: PathLike | None = None,
    *,
    anchor: str | None = None,
    rpc: Any = None,
    network: PathLike | None = None,
    task: str | None = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
    see: "Callable[[Entry], None]" = lambda entry: None,
) -> "AuditReport":
    """Audit a run folder or an evidence folder.

    Only a `checkpoint` kept elsewhere, or one that the account `anchor` sent to the EVM node `rpc`, can show
    a history cut short or signed anew. With `network`, the blocks come from that live Fabric channel, and
    the folder is needed only for its nodes/. `task` then chooses one of the channel's tasks.

    `rules` are the rules of your own that it may run: as `file.py:Object`, by their installed names, as the objects
    that `run` was given, or as those objects' files in the run's private/objects. `secret` is the file from which the
    server drew its privacy noise. `see` is called with each transaction that counts.

    Bad input raises `InputError`. Any other failure of the audit itself is entered as unchecked.
    """
    from .auditing.audit import audit

    entries = list(map(_rule_entry, rules))
    return audit(
        run, checkpoint, anchor=anchor, rpc=rpc, network=network, task=task, rules=entries, secret=secret, see=see
    )


def report(
    run: PathLike,
    out: PathLike | None = None,
    export: PathLike | None = None,
    *,
    checkpoint: PathLike | None = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
) -> Path:
    """Write the page of a run or a sweep, and return its path. `export` is a folder for its plots and tables.

    A run is audited for it, with the other arguments as `audit` takes them.
    """
    from .reporting.run_page import write_run_page
    from .runs.timeline import Timeline
    from .sweeps.sweep import report_sweep

    page, plots = (None if path is None else Path(path).expanduser() for path in (out, export))
    if page and (page.suffix not in (".html", ".htm") or not page.parent.is_dir()):
        raise InputError(f"cannot write the page to {page}. Name an .html file, in a folder that exists.")
    if is_sweep(run):
        if checkpoint or rules or secret:
            raise InputError(f"{run} is a sweep, whose page shows each run's own audit. Those options are for one run.")
        return report_sweep(Path(run).expanduser(), page, plots)
    timeline = Timeline(RunFolder.existing(run))
    return write_run_page(timeline, audit(run, checkpoint, rules=rules, secret=secret, see=timeline.see), page, plots)


def demo(out: PathLike | None = None) -> "RunResult":
    """Run the bundled scenario `demo`."""
    result: RunResult = run("demo", out)
    return result


def runnable(plan: "Plan", ray: str | None) -> "Plan":
    """Return the plan. Raises `InputError` if `ray` is given and the plan is not a sweep."""
    if ray and not plan.axes:
        raise InputError(f"{plan.origin.label}: --ray spreads the runs of a sweep, and this scenario has no sweep")
    return plan


def is_sweep(folder: PathLike, ray: str | None = None) -> bool:
    """Return whether the folder holds a sweep. Raises `InputError` if `ray` is given and it does not."""
    from .sweeps.sweep import PLAN_FILE

    found = (Path(folder).expanduser() / PLAN_FILE).exists()
    if ray and not found:
        raise InputError(f"--ray spreads the runs of a sweep, and {folder} holds none")
    return found


def _rule_entry(rule: Any) -> str | PlugIn:
    """Return a rule's name or entry. The audit itself never opens an object: it gets those that are opened here."""
    if isinstance(rule, PlugIn):
        return rule
    try:
        if isinstance(rule, str | os.PathLike):
            from .plugins.object_store import SUFFIX, open_object

            return open_object(path.expanduser()) if (path := Path(rule)).suffix == SUFFIX else os.fspath(rule)
        from .scenarios.objects import entry_for

        return PlugIn.check(entry_for(rule))
    except BadSetting as error:
        raise InputError(f"rules: {error.problem}") from None
