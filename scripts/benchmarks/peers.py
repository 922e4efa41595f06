"""Starts fedwitness's peers on a plan."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from measuring import Command, Timing, seconds_of, time_rounds
from plan import Plan, Results
from workloads import HERE

NAMES = {"flower": "Flower", "bare": "Bare loop", "pfl": "pfl", "flower-at-once": "Flower, all messages at once"}

# glibc keeps freed memory and PyTorch takes huge pages, so that no step waits for the kernel to clear fresh ones.
_ALLOCATOR = "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**32}", "THP_MEM_ALLOC_ENABLE=1"
# Flower's simulation scans every unanswered message once for each node, so a large cohort is faster a few at a time.
IN_FLIGHT = 40
_SUMS_ONLY = {"resnet": "it does not aggregate BatchNorm's statistics", "lora": "it has no median"}

#: Follows a plan, writes its results, and is timed.
Runner = Callable[[Plan, Results], Timing]


def export_plan(run: Path, folder: Path) -> Plan:
    """Export in another process. This one must not share PyTorch's pages with those whose memory it measures."""
    shutil.rmtree(folder, ignore_errors=True)
    seconds_of([sys.executable, HERE / "export_plan.py", run, folder])
    return Plan.read(folder)


@dataclass(frozen=True)
class Peers:
    """`environment` is the virtual environment that holds Flower and pfl. The bare loop needs none."""

    environment: Path | None

    def why_not(self, peer: str, workload: str) -> str | None:
        """Say why the peer cannot run the workload, if it cannot."""
        if peer != "bare" and self.environment is None:
            return "only scripts/benchmark starts it, where there is no network"
        return _SUMS_ONLY.get(workload) if peer == "pfl" else None

    def program(self, name: str, *settings: str) -> Command:
        """Begin a command line that runs a program of the environment. `settings` are further variables."""
        assert self.environment
        programs = self.environment / "bin"
        paths = f"PATH={programs}{os.pathsep}{os.environ['PATH']}", f"PYTHONPATH={HERE}"
        return ["env", *paths, *_ALLOCATOR, *settings, programs / name]

    def command(self, peer: str, plan: Plan, results: Results) -> Command:
        folders = plan.folder, results.folder
        if peer == "bare":
            return ["env", *_ALLOCATOR, sys.executable, HERE / "bare_loop.py", *folders]
        if peer.startswith("flower"):
            limit = [f"BENCHMARK_IN_FLIGHT={IN_FLIGHT}"] if peer == "flower" else []
            return [*self.program("python", *limit), HERE / "on_flower.py", *folders]
        processes = "--nproc-per-node", len(os.sched_getaffinity(0)), "--master-addr", "127.0.0.1"
        return [*self.program("torchrun", "GLOO_SOCKET_IFNAME=lo"), *processes, HERE / "on_pfl.py", *folders]

    def runner(self, peer: str) -> Runner:
        return lambda plan, results: time_rounds(self.command(peer, plan, results), results.rounds_file, results.rounds)
