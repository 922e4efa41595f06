"""Runs a sweep: stores its plan in its folder, and makes the runs that are still to do."""

import fcntl
import itertools
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ..errors import BadSetting, InputError
from ..extras import needing
from ..plugins.object_store import open_objects, save_objects
from ..runs.folder import PathLike, RunFolder
from ..scenarios.file_parameters import with_anchored_files
from ..scenarios.loading import Origin, Plan
from ..scenarios.resolving import as_written, resolve
from ..scenarios.schema import AttackEntry
from ..simulation.folders import default_folders
from ..tracking.tracker import catch_up_all, check_tracking
from .jobs import Job, set_aside
from .labels import labels_of
from .local import run_here
from .naming import JobNamer
from .plan_file import PLAN_FILE, StoredPlan, read_plan, write_plan
from .results import SweepResult, page_values, read_row, write_page, write_results
from .tables import Labels, Row
from .worst_case.results import write_study_results
from .worst_case.study import Study, StudyPlan

# (how many runs have ended, how many there are, the row of the one that just did, with its metric's `score`)
Watcher = Callable[[int, int, dict[str, Any] | None], None]


def run_sweep(plan: Plan, out: PathLike | None, ray: str | None, watch: Watcher = lambda *_: None) -> SweepResult:
    """Make the plan's runs that `out` does not hold yet, and write the results of all."""
    folder = Path(out).expanduser() if out is not None else default_folder(plan)
    study = plan.study if isinstance(plan, StudyPlan) else None
    (labels, chosen), namer = _labelled(plan.axes, study), JobNamer(folder)
    try:
        jobs = [namer.job(choice, scenario) for choice, (_, scenario) in zip(chosen, plan.runs, strict=True)]
    except BadSetting as error:
        raise plan.origin.blame(error) from None
    for _, scenario in plan.runs:
        check_tracking(scenario)
    choices = {job.name: choice for job, choice in zip(jobs, chosen, strict=True)}
    errors: dict[str, str | None] = {}
    with ExitStack() as stack:
        if ray:
            with needing("ray"):
                from .on_ray import cluster, run_on_cluster
            stack.enter_context(cluster(ray))
        lock = stack.enter_context(_claimed(folder, plan, jobs, study))

        def row(job: Job) -> dict[str, Any]:
            return read_row(folder, job.name, choices[job.name], errors.get(job.name))

        def results() -> SweepResult:
            rows = list(map(row, jobs))
            return write_study_results(folder, labels, rows, study) if study else write_results(folder, labels, rows)

        due = [job for job in jobs if row(job)["status"] != "completed"]
        if due and (folder / "results.csv").exists():  # If this command is killed, no outdated figure must remain.
            RunFolder(folder).report.unlink(missing_ok=True)
            results()
        try:
            watch(len(jobs) - len(due), len(jobs), None)
            for job in due if ray else ():
                set_aside(folder / job.name)
            if due:
                ending: Any = run_on_cluster(due, folder) if ray else run_here(due, folder, lock)
                for job, errors[job.name] in stack.enter_context(closing(ending)):
                    if edited := job.edited_code():
                        set_aside(folder / job.name)
                        errors[job.name] = f"{edited[0]} was changed while the sweep ran"
                    ended = row(job)
                    if study and not study.keeps_runs and ended["status"] == "completed":
                        _remove_models(RunFolder(folder / job.name))
                    watch(len(jobs) - len(due) + len(errors), len(jobs), ended | {"score": ended.get(ended["metric"])})
        except BaseException:
            stack.close()  # Ends the runs, so that the table is of what they left.
            results()
            raise
        result = results()
        if study:
            write_page(folder, labels, result.rows, study=study)
        elif any(scenario.report for _, scenario in plan.runs):
            write_page(folder, labels, result.rows, attacks=[as_written(one)["attacks"] for _, one in plan.runs])
        ran = zip(result.rows, plan.runs, strict=True)
        catch_up_all((RunFolder(folder / r["run"]), scenario) for r, (_, scenario) in ran if r["status"] == "completed")
        return result


def _remove_models(run: RunFolder) -> None:
    """Delete a completed run's models and the state from which it would resume, which are nearly all of its size."""
    for part in run.nodes, run.memory:
        shutil.rmtree(part, ignore_errors=True)


def report_sweep(folder: Path, out: Path | None, export: Path | None) -> Path:
    """Write a stored sweep's page."""
    labels, rows, attacks, study = _read_sweep(folder)
    return write_page(folder, labels, rows, out, export, attacks, study)


def sweep_view(folder: Path) -> dict[str, Any]:
    """Return the arguments of `pages.write_page` for a sweep that may be running. It links to each run that began."""
    labels, rows, attacks, study = _read_sweep(folder)
    begun = {row["run"] for row in rows if (folder / row["run"]).is_dir()}
    rows = [row | {"status": "begun"} if row["run"] in begun and row["status"] == "not run" else row for row in rows]
    return page_values(folder, labels, rows, attacks, begun, study=study)


def _read_sweep(folder: Path) -> tuple[Labels, list[Row], list[list[dict[str, Any]]], Study | None]:
    """Return a stored sweep's labels, rows, each run's attacks and any study. It runs none of the code they name."""
    stored = read_plan(folder / PLAN_FILE)
    labels, chosen = _labelled(stored.axes, stored.study)
    if len(chosen) != len(stored.runs) or any(Path(str(run)).name != run for run in stored.runs):
        raise InputError(f"{folder / PLAN_FILE} is damaged")
    rows = [read_row(folder, run, choice, None) for run, choice in zip(stored.runs, chosen, strict=True)]
    try:
        attacks = [[AttackEntry.check(one).model_dump() for one in run["attacks"]] for run in stored.runs.values()]
    except (BadSetting, KeyError, TypeError):
        raise InputError(f"{folder / PLAN_FILE} is damaged") from None
    return labels, rows, attacks, stored.study


def _labelled(axes: dict[str, list[Any]], study: Study | None) -> tuple[Labels, list[dict[str, Any]]]:
    """Return each key's labels, and each run's choice of them."""
    if "secure_aggregation" in axes:  # With no settings it is on, and would have an empty label.
        axes = axes | {"secure_aggregation": [option == {} or option for option in axes["secure_aggregation"]]}
    labels = axes if study else {key: labels_of(options) for key, options in axes.items()}
    choices = (dict(zip(labels, choice, strict=True)) for choice in itertools.product(*labels.values()))
    return labels, [choice for choice in choices if not (study and study.refuses(choice))]


def default_folder(plan: Plan) -> Path:
    return next(path for path in default_folders(plan.origin) if not path.exists())


def stored_plan(path: PathLike) -> Plan:
    """Load the plan that a sweep's folder holds, with the plug-ins that it names."""
    file = Path(path).expanduser() / PLAN_FILE
    origin = Origin(str(file), ())
    stored = read_plan(file)
    open_objects(file.parent)
    try:
        # The first release stored a plug-in's paths as they were typed, and opened them from the current folder.
        runs = [resolve(with_anchored_files(values, {"": Path.cwd()})) for values in stored.runs.values()]
    except BadSetting as error:
        raise origin.blame(error) from None
    plan = Plan(origin, stored.axes, [({}, scenario) for scenario in runs])
    return StudyPlan(**vars(plan), study=stored.study) if stored.study else plan


@contextmanager
def _claimed(folder: Path, plan: Plan, jobs: list[Job], study: Study | None) -> Iterator[int]:
    """Lock the folder and store the plan there. It must be new, empty, or hold a sweep over the same keys."""
    file = folder / PLAN_FILE
    if file.exists():
        if read_plan(file).axes.keys() != plan.axes.keys():
            raise InputError(
                f"{folder} holds a sweep over other keys, and a run never overwrites. Choose another --out."
            )
    elif folder.exists() and (not folder.is_dir() or any(entry.name != ".lock" for entry in folder.iterdir())):
        raise InputError(f"{folder} already holds something, and a run never overwrites. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another sweep is running in {folder}") from None
        runs = {job.name: as_written(scenario) for job, (_, scenario) in zip(jobs, plan.runs, strict=True)}
        write_plan(file, StoredPlan(plan.axes, runs, study))
        save_objects(runs, folder)
        yield lock.fileno()
