"""Runs a command, and takes its time or its memory."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

FEDWITNESS = [sys.executable, "-m", "fedwitness"]


def run_command(scenario: dict[str, Any], out: Path) -> list[str]:
    out.with_suffix(".yaml").write_text(json.dumps(scenario))
    return [*FEDWITNESS, "run", str(out.with_suffix(".yaml")), "--out", str(out)]


class Cost(NamedTuple):
    """The seconds that a round took, by the clock and on the processors. If it was cut short, it takes longer."""

    wall: float
    cpu: float
    is_cut_short: bool = False


def seconds_of(
    command: Sequence[str], watch: Callable[[float], None] | None = None, codes: Sequence[int] = (0,)
) -> float:
    """Time a command. `watch` gets the MiB of all its processes ten times a second, which slows it down."""
    started = time.monotonic()
    with _running(command, codes) as process:
        while watch and process.poll() is None:
            watch(_proportional_set_size() / 2**20)
            time.sleep(0.1)
    return time.monotonic() - started


def round_costs(command: Sequence[str], file: Path, header_lines: int = 0, patience: float = math.inf) -> list[Cost]:
    """Return the cost of each round but the first, for a command that adds a line to `file` as a round ends.

    A round that lasts `patience` seconds ends the command. The last round's CPU time is wrong if processes have exited.
    """
    ends: list[tuple[float, float]] = []
    is_cut_short = False
    with _running(command, (0,), lambda: is_cut_short) as process:
        while process.poll() is None and not is_cut_short:
            time.sleep(0.005)
            lines = file.read_bytes().count(b"\n") - header_lines if file.exists() else 0
            is_cut_short = bool(ends) and lines == len(ends) and time.monotonic() - ends[-1][0] > patience
            if new := max(0, lines - len(ends)) + is_cut_short:
                ends += [(time.monotonic(), _cpu_seconds())] * new
        if is_cut_short:
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
    costs = [Cost(end[0] - start[0], end[1] - start[1]) for start, end in itertools.pairwise(ends)]
    return [*costs[:-1], costs[-1]._replace(is_cut_short=True)] if is_cut_short else costs


@contextmanager
def _running(
    command: Sequence[str], codes: Sequence[int], was_killed: Callable[[], bool] = lambda: False
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command, and wait for it when the block ends. If it fails, exit with its output."""
    # So that Flower's workers find the workloads.
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    with tempfile.TemporaryFile() as log:
        yield (process := subprocess.Popen(command, stdout=log, stderr=log, env=environment))
        if process.wait() not in codes and not was_killed():
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-3000:].decode(errors='replace')}")


def peak_memory(command: Sequence[str], codes: Sequence[int] = (0,)) -> float:
    samples: list[float] = []
    seconds_of(command, samples.append, codes)
    return max(samples)


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def against(name: str, ratios: Sequence[float], bar: float, digits: int = 2) -> str:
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
