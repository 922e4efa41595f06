"""A sweep's folder: which runs it has, which are still to do, and their results."""

import fcntl
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import BadSetting, InputError
from ..extras import needing
from ..plugins.digests import content_digest, files_under, joint_digest
from ..runs.folder import PathLike, replacing
from ..runs.spreadsheets import write_csv
from ..scenarios.file_parameters import with_anchored_files
from ..scenarios.loading import Origin, Plan
from ..scenarios.own_code import imported_files, own_files, parameter_files
from ..scenarios.resolving import as_written, resolve
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_own_yaml, write_yaml
from ..simulation.claiming import default_folders
from ..version import __version__
from .jobs import Job, set_aside
from .labels import labels_of
from .local import run_here
from .tables import SEED_KEYS, Table, summarise

FORMAT = 1
PLAN_FILE = "sweep.yaml"
_FACTS = ("status", "rounds", "accuracy", "loss", "final_model", "verdict", "seconds")

# (how many runs have ended, how many there are, the row of the one that just did)
Watcher = Callable[[int, int, dict[str, Any] | None], None]


@dataclass(frozen=True)
class SweepResult:
    """`rows` are those of results.csv."""

    folder: Path
    rows: list[dict[str, Any]]
    tables: list[Table]

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row["status"] != "completed"]


def run_sweep(plan: Plan, out: PathLike | None, ray: str | None, watch: Watcher = lambda *_: None) -> SweepResult:
    labels, chosen = _labelled(plan.axes)
    digest, stamp = cache(content_digest), cache(_stamp)  # The runs share most of their files.
    jobs = [_job(choice, scenario, digest, stamp) for choice, (_, scenario) in zip(chosen, plan.runs, strict=True)]
    choices = {job.name: choice for job, choice in zip(jobs, chosen, strict=True)}
    errors: dict[str, str | None] = {}
    with ExitStack() as stack:
        if ray:
            with needing("ray"):
                from .on_ray import cluster, run_on_cluster
            stack.enter_context(cluster(ray))
        folder, lock = stack.enter_context(_claimed(out, plan, jobs))

        def row(job: Job) -> dict[str, Any]:
            return _row(folder, job.name, choices[job.name], errors.get(job.name))

        due = [job for job in jobs if row(job)["status"] != "completed"]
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
                    watch(len(jobs) - len(due) + len(errors), len(jobs), row(job))
        except BaseException:
            stack.close()  # Ends the runs, so that the table is of what they left.
            _write_results(folder, labels, list(map(row, jobs)))
            raise
        result = _write_results(folder, labels, list(map(row, jobs)))
        if any(scenario.report for _, scenario in plan.runs):
            _write_page(folder, labels, result.rows)
        return result


def report_sweep(folder: Path, out: Path | None, export: Path | None) -> Path:
    """It runs none of the files that the sweep names."""
    stored = _read_plan(folder / PLAN_FILE)
    labels, chosen = _labelled(stored["axes"])
    if len(chosen) != len(stored["runs"]) or any(Path(str(run)).name != run for run in stored["runs"]):
        raise InputError(f"{folder / PLAN_FILE} is damaged")
    rows = [_row(folder, run, choice, None) for run, choice in zip(stored["runs"], chosen, strict=True)]
    return _write_page(folder, labels, rows, out, export)


def _labelled(axes: dict[str, list[Any]]) -> tuple[dict[str, list[Any]], list[dict[str, Any]]]:
    """Each key's labels, and each run's choice of them."""
    labels = {key: labels_of(options) for key, options in axes.items()}
    return labels, [dict(zip(labels, choice, strict=True)) for choice in itertools.product(*labels.values())]


def default_folder(plan: Plan) -> Path:
    return next(path for path in default_folders(plan.origin) if not path.exists())


def stored_plan(path: PathLike) -> Plan:
    file = Path(path).expanduser() / PLAN_FILE
    origin = Origin(str(file), ())
    stored = _read_plan(file)
    try:
        # The first release stored a plug-in's paths as they were typed, and opened them from the current folder.
        runs = [resolve(with_anchored_files(values, {"": Path.cwd()})) for values in stored["runs"].values()]
        return Plan(origin, stored["axes"], [({}, scenario) for scenario in runs])
    except BadSetting as error:
        raise origin.blame(error) from None


def _read_plan(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise InputError(f"{file.parent} holds no sweep")
    with suppress(Exception):
        if (stored := read_own_yaml(file))["format"] == FORMAT:
            return {key: dict(stored[key]) for key in ("axes", "runs")}
    raise InputError(f"{file} is damaged, or is of a later format than {FORMAT}")


def _job(
    choice: dict[str, Any],
    scenario: Scenario,
    digest: Callable[[Path], str | None],
    stamp: Callable[[Path], list[Any]],
) -> Job:
    """Its name ends in a digest of all that decides its result, so a kept run is never a stale one."""
    values, data = as_written(scenario), scenario.data.path or []
    if scenario.anchor:
        values["anchor"]["rpc"] = scenario.anchor.rpc
    code = {file: digest(Path(file)) for file in (*own_files(scenario), *imported_files(scenario))}
    inputs = parameter_files(scenario)
    decisive = [
        as_written(scenario) | {"workers": None},
        [*code.values(), *(digest(Path(file)) for file in inputs)],
        [part for path in ([data] if isinstance(data, str) else data) for part in stamp(Path(path))],
        choice,
        __version__,
    ]
    words = "_".join(f"{key}-{label}" if not isinstance(label, str) else label for key, label in choice.items())
    name = f"{re.sub(r'[^A-Za-z0-9.+_-]+', '-', words).strip('.-')[:100]}_{joint_digest(decisive)[:10]}"
    return Job(name, values, code, inputs)


def _stamp(path: Path) -> list[Any]:
    """Data that was edited is other data. It may be large, so only its files' sizes and times are read."""
    with suppress(OSError):
        if path.is_dir():
            return [joint_digest([[file.relative_to(path), *_stamp(file)] for file in files_under(path)])]
        return [path.stat().st_size, path.stat().st_mtime_ns]
    return []


@contextmanager
def _claimed(out: PathLike | None, plan: Plan, jobs: list[Job]) -> Iterator[tuple[Path, int]]:
    """A folder that is new, empty, or holds a sweep over the same keys."""
    folder = Path(out).expanduser() if out is not None else default_folder(plan)
    file = folder / PLAN_FILE
    if file.exists():
        if _read_plan(file)["axes"].keys() != plan.axes.keys():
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
        with replacing(file) as draft:
            draft.write_text(write_yaml({"format": FORMAT, "axes": plan.axes, "runs": runs}), encoding="utf-8")
        yield folder, lock.fileno()


def _row(folder: Path, run: str, choice: dict[str, Any], error: str | None) -> dict[str, Any]:
    summary: dict[str, Any] = {"status": "failed" if error else "not run"}
    with suppress(OSError, ValueError):
        summary = json.loads((folder / run / "summary.json").read_bytes())
    # Figures of a run that stopped early must not pass for results.
    facts = {
        name: summary.get(name) if summary["status"] == "completed" or name == "status" else None for name in _FACTS
    }
    metrics = summary.get("metrics", {}) if summary["status"] == "completed" else {}
    if summary["status"] == "completed" and summary["privacy"]:
        metrics |= {"epsilon": summary["privacy"]["epsilon"]}
    notes = {"warnings": " ".join(summary.get("warnings", [])), "error": error or summary.get("error")}
    return {"run": run} | choice | {key: value for key, value in (facts | metrics | notes).items() if key not in choice}


def _write_results(folder: Path, labels: dict[str, list[Any]], rows: list[dict[str, Any]]) -> SweepResult:
    fixed, metrics = _columns(labels, rows)
    write_csv(folder / "results.csv", [*fixed, *metrics, "warnings", "error"], rows)
    tables = summarise(labels, rows, ["accuracy", *metrics])
    (folder / "table.md").write_text("\n".join(table.markdown() for table in tables), encoding="utf-8")
    (folder / "table.tex").write_text("\n".join(table.latex() for table in tables), encoding="utf-8")
    return SweepResult(folder, rows, tables)


def _write_page(
    folder: Path,
    labels: dict[str, list[Any]],
    rows: list[dict[str, Any]],
    out: Path | None = None,
    export: Path | None = None,
) -> Path:
    from ..reporting.sweep_page import write_sweep_page

    metrics, keys = _columns(labels, rows)[1], [key for key in labels if key not in SEED_KEYS]
    tables = summarise(labels, rows, ["accuracy", *metrics])
    return write_sweep_page(folder, keys, ["accuracy", "loss", *metrics], rows, tables, out, export)


def _columns(labels: dict[str, list[Any]], rows: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Those that every sweep has, and the runs' own metrics."""
    fixed = list(dict.fromkeys(["run", *labels, *_FACTS]))
    return fixed, list(dict.fromkeys(key for row in rows for key in row if key not in (*fixed, "warnings", "error")))
