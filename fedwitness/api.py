"""The Python functions `run`, `resume`, `worst_case`, `audit`, `trace`, `report` and `demo`.

Each imports what it needs when it is called, so that an audit does not load the simulation.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .errors import BadSetting, InputError
from .runs.folder import PathLike, RunFolder
from .settings.groups import PlugIn

if TYPE_CHECKING:
    from .auditing.findings import AuditReport
    from .explorer.server import Explorer
    from .inference.inputs.reading import Inputs
    from .runs.entries import Entry
    from .runs.timeline import Timeline
    from .runs.trace_report import TraceReport
    from .scenarios.loading import Plan, Source
    from .scenarios.schema import Scenario
    from .simulation.run_result import RunResult
    from .sweeps.worst_case.results import WorstCaseResult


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


def worst_case(
    rule: Any,
    scenario: "Source | None" = None,
    out: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    against: Sequence[Any] = (),
    attacks: Sequence[Any] = (),
    without: Sequence[str] = (),
    attackers: int | None = None,
    skews: Sequence[Any] = (),
    seeds: Sequence[int] = (),
    keep_runs: bool = False,
    ray: str | None = None,
) -> "WorstCaseResult":
    """Run an aggregator or a defence against the attacks, beside the rules in `against`, over skews and seeds.

    A rule or an attack is a name, an entry, a class or an instance, or a list of those that act together. An empty
    option stands for its default. Raises `InputError` before anything is written; failed runs are in the result.
    """
    from .sweeps.sweep import run_sweep
    from .sweeps.worst_case.planning import Options, plan_worst_case

    options = Options(against, attacks, without, attackers, skews, seeds, keep_runs)
    return cast("WorstCaseResult", run_sweep(plan_worst_case(rule, scenario, overrides, options), out, ray))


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
    disclosures: PathLike | Sequence[PathLike] = (),
    rounds: Collection[int] = (),
    model: Any = None,
    see: "Callable[[Entry], None]" = lambda entry: None,
) -> "AuditReport":
    """Audit a run folder or an evidence folder.

    Only a `checkpoint` kept elsewhere, or one that the account `anchor` sent to the EVM node `rpc`, can show
    a history cut short or signed anew. With `network`, the blocks come from that live Fabric channel, and
    the folder is needed only for its nodes/. `task` then chooses one of the channel's tasks.

    `rules` are the rules of your own that it may run: as `file.py:Object`, by their installed names, as the objects
    that `run` was given, or as those objects' files in the run's private/objects. `secret` is the file from which the
    server drew its privacy noise. `see` is called with each transaction that counts.

    `disclosures` are files that `disclose` wrote. Their clients are trained again, in all rounds or in `rounds`. A
    `model` of your own runs only if it is given, in the same way as a rule.

    Bad input raises `InputError`. Any other failure of the audit itself is entered as unchecked.
    """
    from .auditing.audit import audit

    entries, inquiry = list(map(_rule_entry, [*rules, *([] if model is None else [model])])), None
    if files := [disclosures] if isinstance(disclosures, str | os.PathLike) else list(disclosures):
        from .disclosure.inquiry import Inquiry

        inquiry = Inquiry([Path(file).expanduser() for file in files], rounds)
    elif rounds or model is not None:
        raise InputError("--round and --model say how to replay a client, so they need --disclosure")
    where: dict[str, Any] = {"anchor": anchor, "rpc": rpc, "network": network, "task": task}
    return audit(run, checkpoint, **where, rules=entries, secret=secret, see=see, inquiry=inquiry)


def trace(
    run: PathLike,
    inputs: "Inputs",
    *,
    reference: "Inputs | None" = None,
    model: Any = None,
    scenario: "Source | None" = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
    ledger: PathLike | None = None,
) -> "TraceReport":
    """Find who taught a run's last model its mistakes on `inputs`: an .npz file, a table, or a pair `(x, y)`.

    `y` holds the right labels. `reference` are ordinary labelled inputs, by default the run's test data. Code of your
    own runs only if it is given: as `model`, as `rules`, or by the run's `scenario`, which may be a server's config.
    `rules` and `secret` are as `audit` takes them. For a deployed task, `ledger` is the gateway's folder.

    Raises `InputError` if the inputs or the run cannot be traced, and `DamagedLedger` if a file was changed.
    """
    from .evidence_folder.sources import source_folders
    from .runs.timeline import Timeline

    folder, with_ledger = source_folders(run, ledger)
    timeline = Timeline.read(with_ledger)
    timeline.folder = folder
    return _trace(timeline, inputs, reference, model, scenario, rules, secret)


def report(
    run: PathLike,
    out: PathLike | None = None,
    export: PathLike | None = None,
    *,
    checkpoint: PathLike | None = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
    disclosures: PathLike | Sequence[PathLike] = (),
    rounds: Collection[int] = (),
    inputs: "Inputs | None" = None,
    reference: "Inputs | None" = None,
    model: Any = None,
    scenario: "Source | None" = None,
) -> Path:
    """Write the page of a run or a sweep, and return its path. `export` is a folder for its plots and tables.

    A run is audited for it, and with `inputs` also traced. The other arguments are as `audit` and `trace` take them.
    """
    from .reporting.run_page import write_run_page
    from .runs.timeline import Timeline
    from .sweeps.sweep import report_sweep

    page, plots = (None if path is None else Path(path).expanduser() for path in (out, export))
    if page and (page.suffix not in (".html", ".htm") or not page.parent.is_dir()):
        raise InputError(f"cannot write the page to {page}. Name an .html file, in a folder that exists.")
    if inputs is None and (reference is not None or scenario is not None):
        raise InputError("--reference and --scenario are for a trace. Name its inputs with --input.")
    if is_sweep(run):
        if checkpoint or rules or secret or disclosures or rounds or inputs is not None or model is not None:
            raise InputError(f"{run} is a sweep, whose page shows each run's own audit. Those options are for one run.")
        return report_sweep(Path(run).expanduser(), page, plots)
    timeline = Timeline(RunFolder.existing(run))
    replay: dict[str, Any] = {
        "disclosures": disclosures,
        "rounds": rounds,
        "model": model if disclosures or inputs is None else None,
    }
    audited = audit(run, checkpoint, rules=rules, secret=secret, see=timeline.see, **replay)
    traced = None if inputs is None else _trace(timeline, inputs, reference, model, scenario, rules, secret)
    return write_run_page(timeline, audited, page, plots, traced)


def explore(
    run: PathLike,
    port: int = 0,
    *,
    checkpoint: PathLike | None = None,
    rules: Sequence[Any] = (),
    secret: PathLike | None = None,
) -> "Explorer":
    """Serve the live page of a run, a sweep, a role or evidence on 127.0.0.1, and return at once.

    The result has the page's `url`, `wait` and `close`. Port 0 is any free one. The other arguments are `audit`'s.
    """
    from .explorer.run_source import AuditOptions
    from .explorer.server import Explorer

    return Explorer(Path(run).expanduser(), port, AuditOptions(checkpoint, tuple(map(_rule_entry, rules)), secret))


def demo(out: PathLike | None = None) -> "RunResult":
    """Run the bundled scenario `demo`."""
    result: RunResult = run("demo", out)
    return result


def demo_consortium(out: PathLike | None = None) -> Path:
    """Run `demo consortium` without its commentary, and return its folder. Raises `RunFailed` if a step fails."""
    from .demos.consortium import run_consortium_demo
    from .demos.narrator import Narrator

    return run_consortium_demo(out, Narrator())


def runnable(plan: "Plan", ray: str | None) -> "Plan":
    """Return the plan. Raises `InputError` if `ray` is given and the plan is not a sweep."""
    if ray and not plan.axes:
        raise InputError(f"{plan.origin.label}: --ray spreads the runs of a sweep, and this scenario has no sweep")
    if ray and any(scenario.flower for _, scenario in plan.runs):
        raise InputError(f"{plan.origin.label}: --ray does not send a Flower app to other machines. Leave it out.")
    return plan


def is_sweep(folder: PathLike, ray: str | None = None) -> bool:
    """Return whether the folder holds a sweep. Raises `InputError` if `ray` is given and it does not."""
    from .sweeps.plan_file import PLAN_FILE

    found = (Path(folder).expanduser() / PLAN_FILE).exists()
    if ray and not found:
        raise InputError(f"--ray spreads the runs of a sweep, and {folder} holds none")
    return found


def _trace(
    timeline: "Timeline",
    inputs: "Inputs",
    reference: "Inputs | None",
    model: Any,
    scenario: "Source | None",
    rules: Sequence[Any],
    secret: PathLike | None,
) -> "TraceReport":
    from .forensics.trace import TraceOptions, trace_run

    model = _rule_entry(model) if isinstance(model, str | os.PathLike) else model  # It may be an object's file.
    options = TraceOptions(reference, model, _named_scenario(timeline, scenario), list(map(_rule_entry, rules)), secret)
    return trace_run(timeline, inputs, options)


def _named_scenario(timeline: "Timeline", given: "Source | None") -> "Scenario | None":
    """Load the scenario, or the deployed server's config, that the user has named for a run."""
    from .forensics.run_scenario import read_scenario
    from .settings.yaml_text import read_yaml_file

    if given is None:
        return None
    if not isinstance(given, Mapping) and (path := Path(given).expanduser()).is_file():
        from .deployment.config import ServerConfig, blaming

        with blaming(given):
            if isinstance(values := read_yaml_file(path), dict) and "gateway" in values:
                return ServerConfig.read(path).scenario(timeline.task)
    return read_scenario(timeline.folder, given)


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
