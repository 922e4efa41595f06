"""Runs a command, and takes its time or its memory."""

import itertools
import json
import math
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import psutil

from fedwitness.fl_nodes.events import GlobalModelPublished
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.journal import parse_events
from fedwitness.runs.results import read_metrics

FEDWITNESS = [sys.executable, "-m", "fedwitness"]

_POLL_SECONDS, _LONGEST_COMMAND, _SHOWN_BYTES = 0.005, 600, 3000

Command = Sequence[object]
LineTest = Callable[[bytes], bool]


def run_command(scenario: dict[str, Any], out: Path) -> list[str]:
    out.with_suffix(".yaml").write_text(json.dumps(scenario))
    return [*FEDWITNESS, "run", str(out.with_suffix(".yaml")), "--out", str(out)]


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


class Cost(NamedTuple):
    """The seconds that a round took, by the clock and on the processors. If it was cut short, it takes longer."""

    wall: float
    cpu: float
    is_cut_short: bool = False


class Timing(NamedTuple):
    """The seconds of a whole command, and the mean cost of its steady rounds."""

    whole: float
    round: Cost


class Failed(SystemExit):
    """A measurement cannot be made, or would be wrong."""


class Job:
    """A command that runs until it ends by itself, or until its `with` block does."""

    def __init__(self, command: Command) -> None:
        self._command, self._resources = list(map(str, command)), ExitStack()

    def __enter__(self) -> Self:
        self._log = log = self._resources.enter_context(tempfile.TemporaryFile())
        # In an empty folder, since `python -m` would import whatever fedwitness the current one holds.
        folder = self._resources.enter_context(tempfile.TemporaryDirectory())
        environment, self._started = os.environ | {"OMP_NUM_THREADS": "1"}, time.monotonic()
        self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=environment, cwd=folder)
        (timer := threading.Timer(_LONGEST_COMMAND, self._kill)).start()
        self._resources.callback(timer.cancel)
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources:
            self._kill()
            self._process.wait()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> float:
        """Return the seconds from its start to its end. Raises `Failed` if it fails."""
        code, seconds = self._process.wait(), time.monotonic() - self._started
        if code:
            raise self.failure(f"failed with {code} after {seconds:.0f} s")
        return seconds

    def failure(self, what: str) -> Failed:
        """Word an error, with the end of the command's output."""
        log = self._log.fileno()
        output = os.pread(log, _SHOWN_BYTES, max(0, os.fstat(log).st_size - _SHOWN_BYTES))
        return Failed(f"{shlex.join(self._command)} {what}:\n{output.decode(errors='replace')}")

    def _kill(self) -> None:
        with suppress(psutil.Error):
            if self._process.returncode is None:
                for process in [own := psutil.Process(self._process.pid), *own.children(recursive=True)]:
                    with suppress(psutil.Error):
                        process.kill()


def seconds_of(command: Command, watch: Callable[[float], None] | None = None, pause: float = 0.1) -> float:
    """Time a command. `watch` gets the MiB of all its processes after each `pause`, which slows it down."""
    with Job(command) as job:
        while watch and job.is_running:
            watch(_proportional_set_size() / 2**20)
            time.sleep(pause)
        return job.wait()


def peak_memory(command: Command, pause: float = 0.1) -> float:
    samples: list[float] = []
    seconds_of(command, samples.append, pause)
    return max(samples)


def time_rounds(command: Command, file: Path, rounds: int, counts: LineTest = bool, skipped: int = 0) -> Timing:
    """Time a command that adds a line to `file` as each round ends. The first round warms up, and does not count.

    A round ends when its global model is ready, and the one before has been scored. Only lines that pass `counts`
    count, and not the first `skipped` of them.
    """
    ends = []
    with Job(command) as job, closing(_LineCounter(file, counts)) as lines:
        for round_id in 1, rounds:
            while job.is_running and lines.count() - skipped < round_id:
                time.sleep(_POLL_SECONDS)
            ends.append((lines.count(), time.monotonic(), _cpu_seconds()))
        whole, (count, wall, cpu) = job.wait(), (last - first for first, last in zip(*ends, strict=True))
        if (ended := lines.count() - skipped) != rounds:
            raise job.failure(f"ended {max(0, ended)} of its {rounds} rounds")
        if not count:
            raise job.failure("ended its rounds too close together to be timed")
    return Timing(whole, Cost(wall / count, cpu / count))


def time_server(command: Command, folder: Path, rounds: int) -> Timing:
    """Time a command that runs fedwitness's server in `folder`, by the global models in its journal."""
    journal = RunFolder(folder).journal

    def is_global_model(line: bytes) -> bool:
        events = parse_events([line + b"\n"], journal) if b'"cohort"' in line else ()  # To parse all would cost time.
        return any(isinstance(event, GlobalModelPublished) for event in events)

    return time_rounds(command, journal, rounds, is_global_model, skipped=1)


def time_run(scenario: dict[str, Any], out: Path, before: Command = ()) -> Timing:
    """Time a run of fedwitness, and check that each round used all its clients. `before` starts the command line."""
    timing = time_server([*before, *run_command(scenario, out)], out, scenario["rounds"])
    require_no_exclusions(out)
    return timing


def require_no_exclusions(run: Path) -> None:
    if short := [number for number, row in read_metrics(RunFolder(run)).items() if row["excluded"]]:
        raise Failed(f"fedwitness left clients out of round {short[0]}")


def round_costs(command: Command, file: Path, patience: float = math.inf) -> list[Cost]:
    """Return the cost of each round but the first, for a command that adds a line to `file` as a round ends.

    A round that lasts `patience` seconds ends the command. The last round's CPU time is wrong if processes have exited.
    """
    ends: list[tuple[float, float]] = []
    is_cut_short = False
    with Job(command) as job, closing(_LineCounter(file)) as counter:
        while job.is_running and not is_cut_short:
            time.sleep(_POLL_SECONDS)
            lines = counter.count()
            is_cut_short = bool(ends) and lines == len(ends) and time.monotonic() - ends[-1][0] > patience
            if new := lines - len(ends) + is_cut_short:
                ends += [(time.monotonic(), _cpu_seconds())] * new
        if not is_cut_short:
            job.wait()
    costs = [Cost(end[0] - start[0], end[1] - start[1]) for start, end in itertools.pairwise(ends)]
    return [*costs[:-1], costs[-1]._replace(is_cut_short=True)] if is_cut_short else costs


class _LineCounter:
    """Counts the whole lines that pass a test, in a file that grows, and that may not be there yet."""

    def __init__(self, path: Path, counts: LineTest = bool) -> None:
        self._path, self._counts, self._count, self._rest = path, counts, 0, b""
        self._file: BinaryIO | None = None

    def count(self) -> int:
        if self._file is None and self._path.exists():
            self._file = self._path.open("rb")
        *lines, self._rest = (self._rest + (self._file.read() if self._file else b"")).split(b"\n")
        self._count += sum(map(self._counts, lines))
        return self._count

    def close(self) -> None:
        if self._file:
            self._file.close()


def spread(values: Sequence[float], digits: int = 2) -> str:
    """Show the median, and the range if there are several values."""
    if len(values) == 1:
        return f"{values[0]:.{digits}f}"
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def against(name: str, ratios: Sequence[float], bar: float | None, digits: int = 2) -> str:
    """Return a table's row for a ratio, which says whether its median meets the bar."""
    if bar is None:
        return f"| {name} | {spread(ratios, digits)} | | |"
    verdict = "met" if statistics.median(ratios) <= bar else "**missed**"
    return f"| {name} | {spread(ratios, digits)} | {bar:g} | {verdict} |"


def _cpu_seconds() -> float:
    """Return the CPU time of this process's running descendants, with that of the children they have waited for."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _proportional_set_size() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
