"""Runs a sweep's jobs on this machine."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from ..scenarios.schema import cores
from .jobs import Job, JobProcess, job_server


def run_here(jobs: list[Job], folder: Path, lock: int) -> Iterator[tuple[Job, str | None]]:
    """Run the jobs, and yield each with its error as it ends.

    They hold `lock` too, so no second sweep starts while one of them is still running.
    """
    at_once = max(1, cores() // max(job.scenario["workers"] for job in jobs))
    running: dict[JobProcess, Job] = {}

    def ended(most_left: int) -> Iterator[tuple[Job, str | None]]:
        while len(running) > most_left:
            ready = wait([process.fileno() for process in running])
            process = next(process for process in running if process.fileno() in ready)
            error = process.wait()
            yield running.pop(process), error

    with ExitStack() as stack:
        server = stack.enter_context(job_server({name for job in jobs for name in job.imports}))
        if any(job.scenario["report"] for job in jobs):
            import_module("fedwitness.reporting.sweep_page")  # Now, while a core is idle.
        stack.callback(lambda: [process.wait() for process in running])
        lifeline, held = os.pipe()
        for end in lifeline, held:
            stack.callback(os.close, end)
        for job, shared_data in _with_shared_data(jobs):
            yield from ended(at_once - 1)
            running[JobProcess(server, job.scenario, folder / job.name, lifeline, lock, shared_data)] = job
        yield from ended(0)


def _with_shared_data(jobs: list[Job]) -> Iterator[tuple[Job, int | None]]:
    """Yield the jobs of one data set after another, each with their file, which lasts until the last of them ends."""
    groups: dict[str | None, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.data_key].append(job)
    for key, group in groups.items():
        with tempfile.TemporaryFile() if key and len(group) > 1 else nullcontext() as file:
            yield from ((job, file.fileno() if file else None) for job in group)
