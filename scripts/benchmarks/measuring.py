"""Runs a command, and takes its time or its memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

FEDWITNESS = [sys.executable, "-m", "fedwitness"]


def run_command(scenario: dict[str, Any], out: Path) -> list[str]:
    out.with_suffix(".yaml").write_text(json.dumps(scenario))
    return [*FEDWITNESS, "run", str(out.with_suffix(".yaml")), "--out", str(out)]


def seconds_of(
    command: Sequence[str], watch: Callable[[float], None] | None = None, codes: Sequence[int] = (0,)
) -> float:
    """`watch` is given the MiB of all its processes ten times a second. That takes time, so time another run."""
    # So that Flower's workers find the workloads.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
    with tempfile.TemporaryFile() as log:
        started, process = time.monotonic(), subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        while watch and process.poll() is None:
            watch(_proportional_set_size() / 2**20)
            time.sleep(0.1)
        if process.wait() not in codes:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-3000:].decode(errors='replace')}")
        return time.monotonic() - started


def peak_memory(command: Sequence[str], codes: Sequence[int] = (0,)) -> float:
    samples: list[float] = []
    seconds_of(command, samples.append, codes)
    return max(samples)


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def against(name: str, ratios: Sequence[float], bar: float) -> str:
    return f"| {name} | {spread(ratios)} | {bar:g} | {'met' if statistics.median(ratios) <= bar else '**missed**'} |"


def _proportional_set_size() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
