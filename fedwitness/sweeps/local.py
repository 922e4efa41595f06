"""Runs a sweep's jobs on this machine."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from ..scenarios.schema import cores
from .jobs import Job, run_job


def run_here(jobs: list[Job], folder: Path, lock: int) -> Iterator[tuple[Job, str | None]]:
    """Run the jobs, and yield each with its error as it ends.

    They hold `lock` too, so no second sweep starts while one of them is still running.
    """
    at_once = max(1, cores() // max(job.scenario["workers"] for job in jobs))
    lifeline, held = os.pipe()
    with open(lifeline, "rb"), ThreadPoolExecutor(at_once) as pool, open(held, "wb"):
        running = {pool.submit(run_job, job.scenario, folder / job.name, lifeline, (lock,)): job for job in jobs}
        try:
            for done in as_completed(running):
                yield running[done], done.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
