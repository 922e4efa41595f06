"""From one scenario to a finished run folder."""

import itertools
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedwitness.attacks.base import overridden
from fedwitness.attacks.campaign import AttackFailed
from fedwitness.attacks.on_ledger import rewrite_history
from fedwitness.fl_nodes.store import remove_scratch_files
from fedwitness.network.consortium import embedded_writer

from ..auditing.audit import audit
from ..auditing.findings import AuditReport
from ..errors import BadSetting, FedwitnessError, InputError, RunFailed
from ..extras import needing
from ..run_folder import PathLike, RunFolder
from ..scenarios.loading import Origin
from ..scenarios.resolving import as_written
from ..scenarios.schema import Scenario
from ..settings.yaml_text import write_yaml
from ..steering import Stopped, is_live, live, stop
from ..stored_ledger import current_checkpoint
from ..timeline import Timeline
from .anchoring import RunAnchors
from .campaigns import campaign_of
from .events import Event
from .processes import run_processes
from .recorder import Recorder, write_json
from .repair import Repair

Watcher = Callable[[Event], None]


@dataclass(frozen=True)
class RunResult:
    """`summary` and `metrics` are what summary.json and metrics.csv hold. `audit` needs `report: true`."""

    folder: Path
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    audit: AuditReport | None

    @property
    def accuracy(self) -> float:
        return float(self.summary["accuracy"])

    @property
    def final_model(self) -> str:
        return str(self.summary["final_model"])

    def __fspath__(self) -> str:
        return str(self.folder)


def run_scenario(
    scenario: Scenario, origin: Origin, out: PathLike | None, watch: Watcher, repair: Repair | None = None
) -> RunResult:
    started = time.monotonic()
    anchors = _check_surroundings(scenario, origin)
    folder, created = _claim_folder(out, origin, write_yaml(as_written(scenario)))
    try:
        with live(folder):
            recorder = Recorder(folder, scenario)
            if repair:
                if is_live(repair.folder):
                    why = f"a debugger stopped the run, to restart round {repair.parent.round_id} in {folder.path}"
                    stop(repair.folder, why)
                write_json(folder.repair, repair.model_dump())
                recorder.inherit(repair)
            return _run_in(folder, scenario, recorder, anchors, watch, started)
    except BadSetting as error:
        folder.scenario.unlink()
        folder.repair.unlink(missing_ok=True)
        with suppress(OSError):  # Another run may have come to share a parent.
            for path in created:
                path.rmdir()
        raise origin.blame(error) from None


def _run_in(
    folder: RunFolder,
    scenario: Scenario,
    recorder: Recorder,
    anchors: RunAnchors | None,
    watch: Watcher,
    started: float,
) -> RunResult:
    def on_event(event: Event) -> None:
        recorder.record(event)
        if anchors:
            anchors.see(event, folder)
        watch(event)

    def summarise(status: str, **more: Any) -> dict[str, Any]:
        if anchors and anchors.is_pending:
            recorder.more_warnings.append("An anchor was under way when the run ended. It may still be mined.")
        return recorder.write_summary(status, time.monotonic() - started, **more)

    anchored = None
    try:
        watch({"kind": "folder", "path": str(folder.path)})
        try:
            run_processes(folder, on_event)
        finally:
            if not recorder.bad_setting:
                _close_folder(folder, recorder)
        if recorder.completed and anchors:
            anchored = _anchor_at_the_end(anchors, folder, recorder)
        if recorder.completed:
            _let_the_operator_rewrite(scenario, folder, recorder)
        timeline = Timeline(folder)
        report = _closing_audit(scenario, timeline) if recorder.completed and scenario.report else None
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit | Stopped) else "failed"
        summarise("completed" if recorder.completed else status)
        raise

    if recorder.bad_setting:
        raise recorder.bad_setting
    if not recorder.completed:
        message = _explain_failure(folder, recorder.error)
        summarise("failed", error=message)
        raise RunFailed(f"{message}\nWhat the run did so far is in {folder.path}")
    summary = summarise("completed", verdict=report and report.verdict, anchor=anchored)
    if report:
        from ..reporting.run_page import write_run_page

        write_run_page(timeline, report)
    return RunResult(folder.path, summary, recorder.metrics, report)


def _check_surroundings(scenario: Scenario, origin: Origin) -> RunAnchors | None:
    try:
        if scenario.ledger.name == "fabric":
            with needing("fabric"):
                from .on_fabric import check_fabric
            check_fabric(scenario.ledger)
        if scenario.network.interceptor == "packets":
            _check_packets()
        return RunAnchors(scenario.anchor) if scenario.anchor else None
    except BadSetting as error:
        raise origin.blame(error) from None


def _check_packets() -> None:
    if platform.system() != "Linux":
        raise BadSetting("network.interceptor", "packets needs Linux. The relay runs anywhere.")
    with needing("packets"):
        for module in "netfilterqueue", "scapy":
            if not find_spec(module):
                raise ModuleNotFoundError(name=module)


def _let_the_operator_rewrite(scenario: Scenario, folder: RunFolder, recorder: Recorder) -> None:
    """After the checkpoint and the anchors, which stand for what others saw while it was true."""
    campaigns = (campaign_of(scenario, index) for index in range(len(scenario.attacks)))
    if rewriting := [campaign for campaign in campaigns if overridden(campaign.attack, ("attack_history",))]:
        try:
            rewrite_history(rewriting, folder.ledger, embedded_writer(folder.keys), recorder.report)
        except AttackFailed as error:
            recorder.completed, recorder.error = False, {"message": str(error)}
        recorder.write_truth()


def _anchor_at_the_end(anchors: RunAnchors, folder: RunFolder, recorder: Recorder) -> dict[str, Any]:
    try:
        return anchors.finish(folder)
    except FedwitnessError as error:
        anchors.warnings.append(f"At the end, {error}")
        raise RunFailed(f"training is complete, but {error}\nTry again with: fedwitness anchor {folder.path}") from None
    finally:
        recorder.more_warnings += anchors.warnings


def _closing_audit(scenario: Scenario, timeline: Timeline) -> AuditReport:
    """The experimenter has all that an auditor might be given."""
    folder = timeline.folder
    secret = folder.secret if folder.secret.exists() else None
    return audit(folder.path, rules=scenario.rule_names, secret=secret, see=timeline.see)


def default_folders(origin: Origin) -> Iterator[Path]:
    stem = f"runs/{Path(origin.label).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    return (Path(stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))


def _claim_folder(out: PathLike | None, origin: Origin, scenario_text: str) -> tuple[RunFolder, list[Path]]:
    """The run's folder, and the folders that had to be made for it."""
    for path in [Path(out).expanduser()] if out is not None else default_folders(origin):
        folder = RunFolder(path)
        try:
            missing = [parent for parent in (path, *path.parents) if not parent.exists()]
            if not missing and (not path.is_dir() or any(path.iterdir())):
                continue
            path.mkdir(parents=True, exist_ok=True)
            # Of two runs that found the folder empty, only one can create this file.
            with suppress(FileExistsError), folder.scenario.open("x", encoding="utf-8") as file:
                file.write(scenario_text)
                return folder, missing
        except OSError as error:
            raise InputError(f"cannot write to {path}: {error.strerror}. Choose another --out.") from None
    raise InputError(f"{out} already holds something, and a run never overwrites. Choose another --out.")


def _close_folder(folder: RunFolder, recorder: Recorder) -> None:
    remove_scratch_files(folder.nodes)
    if folder.ledger.exists():  # The run may have ended before its first block.
        write_json(folder.checkpoint, current_checkpoint(folder).model_dump())
    recorder.write_truth()


def _explain_failure(folder: RunFolder, error: Event | None) -> str:
    if error is None:
        return "the run's first process died without a word; it may have been killed for lack of memory"
    if "traceback" not in error:
        return str(error["message"])
    (folder.path / "error.txt").write_text(error["traceback"], encoding="utf-8", errors="backslashreplace")
    return f"{error['message']} (the traceback is in error.txt)"
