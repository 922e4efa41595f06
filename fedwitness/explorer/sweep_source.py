"""Follows a sweep's folder, and opens its runs when a browser asks for them."""

import json
import secrets
from contextlib import suppress
from pathlib import Path

from ..reporting.pages import render_page
from ..runs.folder import RunFolder
from ..runs.locks import is_live
from ..sweeps.sweep import sweep_view
from .run_source import AuditOptions, RunSource

#: A run that was not looked at while this many others were is forgotten, and audited again on the next visit.
MAX_OPEN_RUNS = 6


class SweepSource:
    """The live page of a sweep. It is made again whenever a run begins or ends."""

    def __init__(self, folder: Path) -> None:
        self.edition = secrets.token_hex(4)
        self._folder, self._version = folder, 0
        self._runs: dict[str, RunSource] = {}  # In the order of their last use.
        self._render()

    def is_running(self) -> bool:
        """Whether one of its runs is under way."""
        with suppress(OSError):
            return any(is_live(RunFolder(self._folder / name)) for name in self._states())
        return False

    def advance(self, seconds: float, is_running: bool) -> bool:
        if self._states() != self._rendered:
            self._render()
        return False

    def html(self) -> str:
        return self._html

    def news(self, after: int) -> tuple[int, str]:
        return self._version, json.dumps({"page": self._html} if after < self._version else {})

    def run(self, name: str) -> RunSource | None:
        """Return one of the sweep's runs, or None if it has not begun one of that name."""
        if name not in self._names or not (self._folder / name).is_dir():
            return None
        opened = self._runs.pop(name, None)
        self._runs[name] = opened or RunSource(RunFolder(self._folder / name), AuditOptions())
        if len(self._runs) > MAX_OPEN_RUNS:
            self._runs.pop(next(iter(self._runs))).close()
        return self._runs[name]

    def close(self) -> None:
        for run in self._runs.values():
            run.close()

    def _render(self) -> None:
        states, view = self._states(), sweep_view(self._folder)
        self.scripts = view["scripts"] = (*view["scripts"], "live_sweep.js")
        self._html, self._names = "".join(render_page(**view, is_live=True)), {row["run"] for row in view["rows"]}
        self._rendered, self._version = states, self._version + 1

    def _states(self) -> dict[str, int | None]:
        """Return each folder of a run, with the time at which its summary was written."""
        summaries = (RunFolder(path).summary for path in self._folder.iterdir() if path.is_dir())
        return {file.parent.name: file.stat().st_mtime_ns if file.exists() else None for file in summaries}
