"""From one scenario to a finished run folder."""

import json
import math
import platform
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedwitness.attacks.base import overridden
from fedwitness.attacks.campaign import AttackFailed
from fedwitness.attacks.on_ledger import rewrite_history
from fedwitness.fl_nodes.exchange.store import remove_scratch_files
from fedwitness.ledger_gateway.embedded.storage import recover
from fedwitness.network.consortium import embedded_writer

from ..auditing.anchoring import read_checkpoint
from ..auditing.audit import audit
from ..auditing.findings import AuditReport
from ..errors import BadSetting, FedwitnessError, RunFailed
from ..experiment.campaigns import campaign_of
from ..experiment.recorder import Recorder
from ..extras import needing
from ..runs.folder import PathLike, RunFolder, write_json
from ..runs.journal import Event, Journal, stored_events
from ..runs.locks import Stopped, is_live, stop
from ..runs.repair import Repair
from ..runs.results import read_metrics, read_summary
from ..runs.stored_ledger import current_checkpoint
from ..runs.timeline import Timeline
from ..scenarios.loading import Origin, load_plan
from ..scenarios.resolving import as_written
from ..scenarios.schema import Scenario
from ..settings.yaml_text import write_yaml
from .anchoring import RunAnchors
from .claiming import new_folder, old_folder, require_resumable, require_whole_ledger
from .private_files import require_keys, require_private_files
from .processes import run_processes

Watcher = Callable[[Event], None]

# How often one round is started again, by the cause. A worker that dies again and again will not do better the next
# time. Each hang is of another step, which is then left out, so those come to an end.
RESTARTS_IN_A_ROUND = {"death": 2, "pause": 20, "hang": math.inf}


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
    try:
        anchors = _check_surroundings(scenario)
        if repair:
            require_keys(repair.folder, scenario)
        with new_folder(out, origin, write_yaml(as_written(scenario)), repair) as (folder, lock):
            return _Sitting(folder, lock, scenario, anchors, watch, started).run()
    except BadSetting as error:
        raise origin.blame(error) from None


def resume_run(path: PathLike, watch: Watcher) -> RunResult:
    """Goes on from the ledger. A run that is complete is left as it is."""
    started, folder = time.monotonic(), RunFolder(Path(path).expanduser())
    with old_folder(folder) as lock:
        if not folder.journal.exists() and (summary := read_summary(folder)) and summary.status == "completed":
            rows = list(read_metrics(folder).values())
            return RunResult(folder.path, json.loads(folder.summary.read_bytes()), rows, None)
        require_resumable(folder)
        plan = load_plan(folder.scenario)
        scenario = plan.runs[0][1]
        if folder.ledger.exists():
            require_private_files(folder, scenario)
        elif repair := Repair.of(folder):
            require_keys(repair.folder, scenario)
        try:
            return _Sitting(folder, lock, scenario, _check_surroundings(scenario, folder), watch, started).run()
        except BadSetting as error:
            raise plan.origin.blame(error) from None


class _Sitting:
    """One process's work on a run. Each step can be made again after a kill."""

    def __init__(
        self, folder: RunFolder, lock: int, scenario: Scenario, anchors: RunAnchors | None, watch: Watcher, at: float
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._scenario = scenario
        self._anchors = anchors
        self._watch = watch
        self._started = at
        self._recorder = Recorder(folder, scenario)

    def run(self) -> RunResult:
        folder = self._folder
        try:
            folder.private.mkdir(mode=0o700, exist_ok=True)
            with closing(Journal(folder.journal)) as self._journal:
                result = self._run()
        except OSError as error:
            raise RunFailed(f"{error}\n{self._advice}") from None
        folder.journal.unlink()
        return result

    def _run(self) -> RunResult:
        folder, recorder = self._folder, self._recorder
        if repair := Repair.of(folder):
            if not folder.ledger.exists() and is_live(repair.folder):
                why = f"a debugger stopped the run, to restart round {repair.parent.round_id} in {folder.path}"
                stop(repair.folder, why)
            recorder.inherit(repair)
        recorder.catch_up(self._journal.news())
        if not recorder.is_closed:
            require_whole_ledger(folder, len(recorder.metrics))
        (folder.private / "stop").unlink(missing_ok=True)
        try:
            self._watch(
                {"kind": "folder", "path": str(folder.path)}
                | {"rounds": self._scenario.rounds, "cohort_size": self._scenario.cohort_size}
            )
            if not recorder.is_closed:
                self._train()
            if self._anchors and not recorder.anchor:
                self._note("anchored", receipt=self._anchor_at_the_end(self._anchors))
            self._let_the_operator_rewrite()
            timeline = Timeline(folder)
            report = _closing_audit(self._scenario, timeline) if self._scenario.report else None
        except BadSetting:
            raise
        except _Failure as failure:
            with suppress(OSError):
                self._summarise("failed", error=str(failure))
            raise RunFailed(f"{failure}\n{self._advice}" if failure.can_resume else str(failure)) from None
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit | Stopped) else "failed"
            with suppress(OSError):
                self._summarise("completed" if recorder.completed else status)
            raise
        summary = self._summarise("completed", verdict=report and report.verdict, anchor=recorder.anchor)
        if report:
            from ..reporting.run_page import write_run_page

            write_run_page(timeline, report)
        return RunResult(folder.path, summary, recorder.metrics, report)

    @property
    def _advice(self) -> str:
        path = self._folder.path
        return f"What the run did so far is in {path}. Go on with: fedwitness resume {shlex.quote(str(path))}"

    def _train(self) -> None:
        failure = None
        try:
            failure = None if self._recorder.completed else self._run_processes()
        finally:
            if not (failure and failure["kind"] == "bad-setting"):
                self._close_folder()
        if failure and failure["kind"] == "bad-setting":
            raise BadSetting(failure["key"], failure["problem"])
        if not self._recorder.completed:
            raise _Failure(_explain_failure(self._folder, failure), can_resume=(failure or {}).get("can_resume", True))
        if self._folder.own_fabric.exists():
            from .on_fabric import discard_own_ledgers

            discard_own_ledgers(self._folder)
        self._note("closed")

    def _run_processes(self) -> Event | None:
        """After a worker's death, a pause or an attack that hangs, all the processes start again from the ledger."""
        restarts = Counter[tuple[str, int]]()
        while True:
            failure = run_processes(self._folder, self._lock, self._journal, self._see)
            if restarts and failure and failure["kind"] == "bad-setting":
                message = f"the run's processes had to end, and cannot be replaced: {failure['problem']}"
                return {"kind": "error", "message": message}
            if not (failure and (cause := failure.get("restart"))):
                return failure
            restarts[key := (cause, len(self._recorder.metrics))] += 1
            if restarts[key] > RESTARTS_IN_A_ROUND[cause]:
                return failure
            if cause == "death":
                self._note("replaced", why=failure["message"])

    def _see(self, event: Event) -> None:
        if event["kind"] == "started":  # They tell of an earlier sitting.
            self._folder.summary.unlink(missing_ok=True)
            self._folder.error.unlink(missing_ok=True)
        self._recorder.record(event)
        if self._anchors:
            self._anchors.see(event, self._folder)
        self._watch(event)

    def _note(self, kind: Any, /, **details: Any) -> None:
        self._journal.write(kind, **details)
        for event in self._journal.news():
            self._see(event)

    def _close_folder(self) -> None:
        folder = self._folder
        remove_scratch_files(folder.nodes)
        if folder.ledger.exists():  # The run may have ended before its first block.
            recover(folder.ledger)
            write_json(folder.checkpoint, current_checkpoint(folder).model_dump())
        self._recorder.write_truth()

    def _summarise(self, status: str, **more: Any) -> dict[str, Any]:
        if self._anchors and self._anchors.is_pending:
            self._recorder.more_warnings.append("An anchor was under way when the run ended. It may still be mined.")
        self._recorder.more_warnings += _hang_warnings(self._folder)
        return self._recorder.write_summary(status, time.monotonic() - self._started, **more)

    def _let_the_operator_rewrite(self) -> None:
        """After the checkpoint and the anchors, which stand for what others saw while it was true."""
        scenario, folder = self._scenario, self._folder
        campaigns = (campaign_of(scenario, index) for index in range(len(scenario.attacks)))
        if not (rewriting := [campaign for campaign in campaigns if overridden(campaign.attack, ("attack_history",))]):
            return
        try:
            if self._is_as_closed():
                rewrite_history(rewriting, folder.ledger, embedded_writer(folder.keys), self._note)
        except AttackFailed as error:
            raise _Failure(str(error)) from None
        finally:
            self._recorder.write_truth()

    def _is_as_closed(self) -> bool:
        return current_checkpoint(self._folder) == read_checkpoint(self._folder.checkpoint)

    def _anchor_at_the_end(self, anchors: RunAnchors) -> dict[str, Any]:
        try:
            return anchors.finish(self._folder)
        except FedwitnessError as error:
            anchors.warnings.append(f"At the end, {error}")
            advice = f"Try again with: fedwitness anchor {self._folder.path}"
            raise RunFailed(f"training is complete, but {error}\n{advice}") from None
        finally:
            self._recorder.more_warnings += anchors.warnings


class _Failure(Exception):
    def __init__(self, message: str, *, can_resume: bool = True) -> None:
        super().__init__(message)
        self.can_resume = can_resume


def _hang_warnings(folder: RunFolder) -> list[str]:
    """One for each hook that hung, with the clients that it cost a round."""
    absences: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for event in stored_events(folder.journal, "abandoned"):
        absences[event["what"]].add((event["round_id"], event["node_id"]))
    return [
        f"{what} did not return within server.round_timeout: "
        + ", ".join(f"{client} in round {round_id} (absent)" for round_id, client in sorted(lost))
        for what, lost in absences.items()
    ]


def _check_surroundings(scenario: Scenario, resumed: RunFolder | None = None) -> RunAnchors | None:
    if scenario.ledger.name == "fabric":
        with needing("fabric"):
            from ..experiment.channel import check_fabric_for
        check_fabric_for(scenario.ledger, resumed)
    if scenario.network.interceptor == "packets":
        _check_packets()
    return RunAnchors(scenario.anchor) if scenario.anchor else None


def _check_packets() -> None:
    if platform.system() != "Linux":
        raise BadSetting("network.interceptor", "packets needs Linux. The relay runs anywhere.")
    with needing("packets"):
        for module in "netfilterqueue", "scapy":
            if not find_spec(module):
                raise ModuleNotFoundError(name=module)


def _closing_audit(scenario: Scenario, timeline: Timeline) -> AuditReport:
    """The experimenter has all that an auditor might be given."""
    folder = timeline.folder
    secret = folder.secret if folder.secret.exists() else None
    return audit(folder.path, rules=scenario.rules, secret=secret, see=timeline.see)


def _explain_failure(folder: RunFolder, error: Event | None) -> str:
    if error is None:
        return "the run's first process died without a word; it may have been killed for lack of memory"
    with suppress(OSError):  # The disk may be full.
        if "traceback" in error:
            folder.error.write_text(error["traceback"], encoding="utf-8", errors="backslashreplace")
            return f"{error['message']} (the traceback is in error.txt)"
    return str(error["message"])
