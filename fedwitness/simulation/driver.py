"""Takes one run from its folder to its result: trains, anchors, audits, and writes the summary."""

import math
import shlex
import time
from collections import Counter, defaultdict
from contextlib import closing, suppress
from functools import partial
from typing import Any

from fedwitness.attacks.base import overridden
from fedwitness.attacks.campaign import AttackFailed
from fedwitness.attacks.on_ledger import rewrite_history
from fedwitness.chaincode.records import in_node_order
from fedwitness.fl_nodes.events import Emit, Event
from fedwitness.fl_nodes.exchange.store import remove_scratch_files
from fedwitness.ledger_gateway.embedded.storage import recover
from fedwitness.network.consortium import embedded_writer

from ..auditing.anchoring import read_checkpoint
from ..auditing.audit import audit
from ..auditing.findings import AuditReport
from ..errors import BadSetting, FedwitnessError, RunFailed
from ..experiment.campaigns import campaign_of, passive_attacks
from ..experiment.recorder import Recorder
from ..runs.events import (
    FolderClosed,
    FolderOpened,
    PrivacyAttackScored,
    ProcessFailed,
    RunAnchored,
    RunStarted,
    SettingRefused,
    StepAbandoned,
    WorkerReplaced,
)
from ..runs.folder import RunFolder, write_json
from ..runs.journal import Journal, read_events
from ..runs.locks import Stopped, is_live, stop
from ..runs.privacy_results import PrivacyResults
from ..runs.repair import Repair
from ..runs.stored_ledger import current_checkpoint
from ..runs.timeline import Timeline
from ..scenarios.schema import Scenario
from ..tracking.tracker import Tracker
from .anchoring import RunAnchors
from .processes import Failure, run_processes
from .resume_checks import BlocksVerifiedOnce, require_whole_ledger
from .run_result import RunResult
from .slow_imports import import_all, runner_imports

# How often one round is started again, by the cause. A worker that dies again and again will not do better the next
# time. Each hang is of another step, which is then left out, so those come to an end.
RESTARTS_IN_A_ROUND = {"death": 2, "pause": 20, "hang": math.inf}


class RunDriver:
    """Drives a run, new or resumed, in the user's own process. Each step can be repeated after a kill.

    `lock` is the folder's write lock, `watch` gets each event, and `started` is a time of `time.monotonic`.
    """

    def __init__(
        self, folder: RunFolder, lock: int, scenario: Scenario, anchors: RunAnchors | None, watch: Emit, started: float
    ) -> None:
        self._folder = folder
        self._lock = lock
        self._scenario = scenario
        self._anchors = anchors
        self._watch = watch
        self._started = started
        self._recorder = Recorder(folder, scenario)
        self._tracker = Tracker(folder, scenario)

    def run(self, blocks: BlocksVerifiedOnce | None = None) -> RunResult:
        """Do what is left of the run. Raises `RunFailed`, or `BadSetting` if the scenario cannot run.

        `blocks` are those of its ledger, if the caller has read them already.
        """
        folder = self._folder
        try:
            folder.private.mkdir(mode=0o700, exist_ok=True)
            with closing(Journal(folder.journal)) as self._journal:
                self._catch_up(blocks or BlocksVerifiedOnce(folder))
                with self._tracker:
                    result = self._complete()
        except OSError as error:
            raise RunFailed(f"{error}\n{self._advice}") from None
        folder.journal.unlink()
        return result

    def _catch_up(self, blocks: BlocksVerifiedOnce) -> None:
        """Record what a repair's parent did, and what this run did before it was resumed."""
        folder, recorder = self._folder, self._recorder
        if repair := Repair.of(folder):
            if not folder.ledger.exists() and is_live(repair.folder):
                why = f"a debugger stopped the run, to restart round {repair.parent.round_id} in {folder.path}"
                stop(repair.folder, why)
            recorder.inherit(repair)
        recorder.catch_up(self._journal.news())
        if not recorder.is_closed:
            require_whole_ledger(folder, recorder.last_round, blocks)
        blocks.clear()
        folder.stop_request.unlink(missing_ok=True)

    def _complete(self) -> RunResult:
        folder, recorder, scenario = self._folder, self._recorder, self._scenario
        try:
            self._watch(
                FolderOpened(
                    path=str(folder.path),
                    rounds=scenario.rounds,
                    cohort_size=scenario.cohort_size,
                    metric=recorder.metric,
                )
            )
            if not recorder.is_closed:
                self._train()
            on_privacy = self._privacy_results()
            if self._anchors and not recorder.anchor:
                self._emit(RunAnchored(receipt=self._anchor_at_the_end(self._anchors)))
            self._run_attacks_on_history()
            timeline = Timeline(folder)
            report = _closing_audit(scenario, timeline) if scenario.report else None
        except BadSetting:
            raise
        except _StepFailed as failure:
            with suppress(OSError):
                self._write_summary("failed", error=str(failure))
            raise RunFailed(f"{failure}\n{self._advice}" if failure.can_resume else str(failure)) from None
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit | Stopped) else "failed"
            with suppress(OSError):
                self._write_summary("completed" if recorder.completed and not self._lacks_privacy_results else status)
            raise
        audited = {"verdict": report and report.verdict, "findings": report and _count_findings(report)}
        summary = self._write_summary("completed", **audited, anchor=recorder.anchor, **on_privacy)
        if report:
            from ..reporting.run_page import write_run_page

            write_run_page(timeline, report)
        return RunResult(folder.path, summary, recorder.metrics, report)

    @property
    def _advice(self) -> str:
        path = self._folder.path
        return f"What the run did so far is in {path}. Go on with: fedwitness resume {shlex.quote(str(path))}"

    @property
    def _lacks_privacy_results(self) -> bool:
        return bool(passive_attacks(self._scenario)) and not PrivacyResults.path(self._folder).exists()

    def _privacy_results(self) -> dict[str, Any]:
        """Return the key `privacy_attacks` of the summary, if the run has any, and warn of those with no result."""
        if not (results := PrivacyResults.read(self._folder)):
            return {}
        self._recorder.more_warnings += [
            f"attacks.{one.index} ({one.name}) has no result. {one.detail}"
            for one in results.attacks
            if one.value is None
        ]
        return {"privacy_attacks": [one.model_dump() for one in results.attacks]}

    def _train(self) -> None:
        """Run the launcher, which trains and then runs the attacks on privacy, and close the folder."""
        failure = None
        try:
            failure = None if self._recorder.completed and not self._lacks_privacy_results else self._run_processes()
        finally:
            if not isinstance(failure, SettingRefused):
                self._close_folder()
        if isinstance(failure, SettingRefused):
            raise BadSetting(failure.key, failure.problem)
        if not self._recorder.completed or self._lacks_privacy_results:
            raise _StepFailed(_explain_failure(self._folder, failure), can_resume=not failure or failure.can_resume)
        if self._folder.own_fabric.exists():
            from .on_fabric import discard_own_ledgers

            discard_own_ledgers(self._folder)
        self._emit(FolderClosed())

    def _run_processes(self) -> Failure | None:
        """Run the nodes' processes. After a worker's death, a pause or a hang, all start again from the ledger."""
        restarts, import_ahead = Counter[tuple[str, int]](), partial(import_all, runner_imports(self._scenario))
        while True:
            failure = run_processes(self._folder, self._lock, self._journal, self._dispatch, import_ahead)
            if restarts and isinstance(failure, SettingRefused):
                problem = failure.problem
                return ProcessFailed(message=f"the run's processes had to end, and cannot be replaced: {problem}")
            if not (isinstance(failure, ProcessFailed) and (cause := failure.restart)):
                return failure
            restarts[key := (cause, self._recorder.last_round)] += 1
            if restarts[key] > RESTARTS_IN_A_ROUND[cause]:
                return failure
            if cause == "death":
                self._emit(WorkerReplaced(why=failure.message))

    def _dispatch(self, event: Event) -> None:
        """Pass an event from the journal to the recorder, the anchors and the watcher."""
        if isinstance(event, RunStarted | PrivacyAttackScored):  # These files are from before the run was resumed.
            self._folder.summary.unlink(missing_ok=True)
            self._folder.error.unlink(missing_ok=True)
        self._recorder.record(event)
        if self._anchors:
            self._anchors.anchor_if_due(event, self._folder)
        self._watch(event)

    def _emit(self, event: Event) -> None:
        self._journal.write(event)
        for stored in self._journal.news():
            self._dispatch(stored)

    def _close_folder(self) -> None:
        folder = self._folder
        remove_scratch_files(folder.nodes)
        if folder.ledger.exists():  # The run may have ended before its first block.
            recover(folder.ledger)
            write_json(folder.checkpoint, current_checkpoint(folder).model_dump())
        self._recorder.write_truth()

    def _write_summary(self, status: str, **more: Any) -> dict[str, Any]:
        if self._anchors and self._anchors.is_pending:
            self._recorder.more_warnings.append("An anchor was under way when the run ended. It may still be mined.")
        self._recorder.more_warnings += _hang_warnings(self._folder) + self._tracker.finish(status)
        return self._recorder.write_summary(status, time.monotonic() - self._started, **more)

    def _run_attacks_on_history(self) -> None:
        """Let attacks rewrite the ledger. This comes after the checkpoint and the anchors, which show the true one."""
        scenario, folder = self._scenario, self._folder
        campaigns = (campaign_of(scenario, index) for index in range(len(scenario.attacks)))
        if not (rewriting := [campaign for campaign in campaigns if overridden(campaign.attack, ("attack_history",))]):
            return
        try:
            if current_checkpoint(folder) == read_checkpoint(folder.checkpoint):  # Else it is rewritten already.
                rewrite_history(rewriting, folder.ledger, embedded_writer(folder.keys), self._emit)
        except AttackFailed as error:
            raise _StepFailed(str(error)) from None
        finally:
            self._recorder.write_truth()

    def _anchor_at_the_end(self, anchors: RunAnchors) -> dict[str, Any]:
        try:
            return anchors.finish(self._folder)
        except FedwitnessError as error:
            anchors.warnings.append(f"At the end, {error}")
            advice = f"Try again with: fedwitness anchor {self._folder.path}"
            raise RunFailed(f"training is complete, but {error}\n{advice}") from None
        finally:
            self._recorder.more_warnings += anchors.warnings


class _StepFailed(Exception):
    """A failure whose message goes into summary.json."""

    def __init__(self, message: str, *, can_resume: bool = True) -> None:
        super().__init__(message)
        self.can_resume = can_resume


def _hang_warnings(folder: RunFolder) -> list[str]:
    """Return a warning for each hook that hung, with the clients that it cost a round."""
    absences: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for event in read_events(folder.journal, StepAbandoned):
        absences[event.what].add((event.round_id, event.node_id))
    return [
        f"{what} did not return within server.round_timeout: "
        + ", ".join(f"{client} in round {round_id} (absent)" for round_id, client in sorted(lost))
        for what, lost in absences.items()
    ]


def _closing_audit(scenario: Scenario, timeline: Timeline) -> AuditReport:
    """Audit the run with all that an auditor might be given: the rules' code and the noise secret."""
    folder = timeline.folder
    secret = folder.secret if folder.secret.exists() else None
    return audit(folder.path, rules=scenario.rules, secret=secret, see=timeline.see)


def _count_findings(report: AuditReport) -> dict[str, Any]:
    """Return the key `findings` of summary.json."""
    proofs, suspicions = ([one for one in report.findings if one.kind == kind] for kind in ("proof", "suspicion"))
    suspected = in_node_order({finding.node_id for finding in suspicions if finding.node_id})
    return {"proofs": len(proofs), "suspicions": len(suspicions), "suspected": suspected}


def _explain_failure(folder: RunFolder, failure: ProcessFailed | None) -> str:
    """Return the message for the user, and write any traceback to error.txt."""
    if failure is None:
        return "the run's first process died without a word; it may have been killed for lack of memory"
    if failure.traceback:
        with suppress(OSError):  # The disk may be full.
            folder.error.write_text(failure.traceback, encoding="utf-8", errors="backslashreplace")
            return f"{failure.message} (the traceback is in error.txt)"
    return failure.message
