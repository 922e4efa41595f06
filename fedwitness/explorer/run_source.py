"""Follows the folder of a run or a role, and keeps its page up to date. It works only when it is asked to."""

import os
import secrets
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from ..auditing.anchoring import read_checkpoint
from ..auditing.findings import AuditReport
from ..auditing.running import RunningAudit
from ..auditing.supplied import Supplied
from ..errors import InputError
from ..reporting.pages import render_page
from ..reporting.plots import Plot
from ..reporting.run_page import SCRIPTS, Progress, RunPage
from ..runs.folder import PathLike, RunFolder
from ..runs.locks import is_live, is_paused
from ..runs.results import read_summary
from ..runs.stored_ledger import holds_ledger
from ..runs.timeline import Timeline
from ..settings.groups import PlugIn

_BLOCKS_AT_A_TIME = 50
# A role that stays for further tasks counts as done once its last task has been finished for this long.
_QUIET_SECONDS = 3.0


@dataclass(frozen=True)
class AuditOptions:
    """The options of `audit` that a live page takes."""

    checkpoint: PathLike | None = None
    rules: Sequence[str | PlugIn] = ()
    secret: PathLike | None = None

    def check(self) -> None:
        """Raise `InputError` now for a file that cannot be used."""
        Supplied.read(self.rules, self.secret)
        if self.checkpoint is not None:
            read_checkpoint(self.checkpoint)


class _Reading:
    """One pass through a ledger, from its first block, with the page that it makes."""

    def __init__(self, folder: RunFolder, options: AuditOptions) -> None:
        self.edition, self.files = secrets.token_hex(4), _ledger_files(folder)
        self.audit: RunningAudit | None = None
        timeline = Timeline(folder)
        if holds_ledger(folder):
            self.audit = RunningAudit(
                folder, options.checkpoint, rules=options.rules, secret=options.secret, see=timeline.see
            )
        self.page = RunPage(timeline, self.audit.report if self.audit else AuditReport(), self._address, is_live=True)
        self.is_final = self.is_caught_up = self.has_failed = False
        #: Whether the ledger was still growing as this pass read it. Then it never becomes final.
        self.has_followed = False
        self.last_news = time.monotonic()

    @property
    def is_finished(self) -> bool:
        timeline = self.page.timeline
        return bool(timeline.tasks) and timeline.task.task_id in timeline.finished

    def read_on(self, seconds: float) -> bool:
        """Audit new blocks for about that much CPU time, or as much longer as a busy machine needs to give it."""
        until, latest, has_read = time.thread_time() + seconds, time.monotonic() + 4 * seconds, False
        self.is_caught_up = self.audit is None
        while self.audit and not self.is_caught_up:
            count = self.audit.read_on(_BLOCKS_AT_A_TIME)
            self.is_caught_up, has_read = count < _BLOCKS_AT_A_TIME, has_read or count > 0
            if time.thread_time() >= until or time.monotonic() >= latest:
                break
        if has_read:
            self.last_news = time.monotonic()
        return has_read

    def close(self) -> None:
        if self.audit:
            self.audit.close()

    def _address(self, task_id: str, plot: Plot) -> str:
        """The address changes with the plot, so that a browser which shows it fetches it again."""
        return f"plots/{quote(task_id)}/{plot.name}.svg?v={hash(repr(plot)) % 2**48:x}"


class RunSource:
    """The live page of one folder.

    A ledger that was followed as it grew is audited once more when its run has ended, since blocks and files may have
    changed after they were checked. So the final verdict is always that of `audit`.
    """

    scripts = SCRIPTS

    def __init__(self, folder: RunFolder, options: AuditOptions) -> None:
        self._folder, self._options = folder, options
        if not (folder.scenario.is_file() or _role_folders(folder) or self.is_running()):
            RunFolder.existing(folder.path)
        self._shown = _Reading(folder, options)
        #: The pass that will replace the shown one when it has caught up.
        self._next: _Reading | None = None
        self._progress: Progress | None = None

    @property
    def edition(self) -> str:
        """Names the pass that is shown. Versions count only within one."""
        return self._shown.edition

    @property
    def page(self) -> RunPage:
        return self._shown.page

    def is_running(self) -> bool:
        """Whether a process is writing the folder."""
        with suppress(OSError):
            return any(is_live(RunFolder(path)) for path in (self._folder.path, *_role_folders(self._folder)))
        return False

    def advance(self, seconds: float, is_running: bool) -> bool:
        """Work for about that much CPU time. Returns whether more is waiting."""
        shown = self._shown
        if not self._next and self._is_outdated(shown, is_running):
            self._next = _Reading(self._folder, self._options)
        reading = self._next or shown
        try:
            has_read = self._work_on(reading, seconds, is_running)
        except BaseException:
            # Its audit reads no further, and would pass a part of the ledger off as the whole.
            reading.has_failed, self._next = True, None
            reading.close()
            raise
        if reading is not shown and reading.is_caught_up:
            shown.close()
            self._shown, self._next, self._progress = reading, None, None
        elif reading is not shown:
            reading.page.data.update(reading.page.timeline, reading.page.audit)
        progress = Progress(self._status(is_running, has_read), is_running, self._shown.is_final and not self._next)
        if has_read or is_running or progress != self._progress:
            self._publish(progress)
        return not reading.is_caught_up or (reading.has_followed and not is_running)

    def html(self) -> str:
        """Return the page, with its head as it stands."""
        if self._progress is None:
            self._publish(Progress("Checking the ledger", is_final=False))
        return "".join(render_page("run.html", self.scripts, [], is_live=True, **self.page.values()))

    def news(self, after: int) -> tuple[int, str]:
        """Return the page's version, and the items that changed after that one, as JSON."""
        return self.page.data.version, self.page.data.since(after)

    def close(self) -> None:
        with closing(self._shown):
            if self._next:
                self._next.close()

    def _work_on(self, reading: _Reading, seconds: float, is_running: bool) -> bool:
        """Read on, and make the last checks if this pass has seen a ledger at rest. Returns whether a block was new."""
        has_read = not reading.is_final and reading.read_on(seconds)
        if reading.audit and reading.is_caught_up and not (reading.has_followed or reading.is_final):
            if self._is_at_rest(reading, is_running) and _ledger_files(self._folder) == reading.files:
                reading.audit.end()
                reading.is_final = True
            else:
                reading.has_followed = True
        return has_read

    def _publish(self, progress: Progress) -> None:
        page = self.page
        page.update(progress)
        for task_id, parts in page.parts.items():
            page.data.put("parts" if task_id is None else f"parts/{task_id}", parts)
        page.data.put("isRunning", progress.is_running)
        self._progress = progress

    def _is_outdated(self, reading: _Reading, is_running: bool) -> bool:
        if reading.has_failed:
            return True
        if reading.audit is None:
            return holds_ledger(self._folder)
        if reading.is_final:
            return _ledger_files(self._folder) != reading.files
        is_quiet = not is_running or time.monotonic() - reading.last_news > _QUIET_SECONDS
        return reading.is_caught_up and is_quiet and self._is_at_rest(reading, is_running)

    def _is_at_rest(self, reading: _Reading, is_running: bool) -> bool:
        """Whether no further block is to be expected for now. A role may stay for another task, and a run does not."""
        return not is_running or (reading.is_finished and not self._folder.scenario.is_file())

    def _status(self, is_running: bool, has_read: bool) -> str:
        reading, timeline = self._next or self._shown, self.page.timeline
        checked = f"{reading.page.audit.checked['blocks']:,} blocks so far"
        is_finished = self._shown.is_finished
        if not reading.is_caught_up:
            if is_running:
                return f"Running. The audit is catching up: {checked}"
            return f"Checking the whole ledger{' once more' if self._next else ''}: {checked}"
        if not is_running and reading.audit is None:
            return "Not running, and it has no ledger yet"
        if not is_running:
            summary = read_summary(self._folder)
            return "Finished" if is_finished else f"Stopped before the end{f' ({summary.status})' if summary else ''}"
        if is_finished:
            return "The task is finished"
        if not timeline.rounds:
            return "Starting: waiting for the first round"
        state = "Paused by a debugger" if not has_read and is_paused(self._folder) else "Running"
        return f"{state}: round {len(timeline.rounds):,} of {timeline.task.rounds:,}"


def _role_folders(folder: RunFolder) -> list[Path]:
    """Return the folders that deployed roles lock while they run. Nothing in them is read."""
    try:
        return list((folder.private / "roles").iterdir())
    except OSError:
        return []


def _ledger_files(folder: RunFolder) -> set[tuple[str, int, int]]:
    """Return the name, size and time of what ledger/ holds, but for the files that SQLite's readers touch."""
    try:
        found = [(entry.name, entry.stat()) for entry in os.scandir(folder.ledger) if not entry.name.endswith("-shm")]
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise InputError(f"cannot read {folder.ledger}: {error.strerror}") from None
    return {(name, status.st_size, status.st_mtime_ns) for name, status in found if status.st_size}
