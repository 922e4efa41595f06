"""Many clients, many rounds and many kills: python scripts/benchmarks/scale.py DATA [--part NAME]...

All of it runs under a limit of 1,024 open files.
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from measuring import FEDWITNESS, peak_memory, run_command, seconds_of, time_server
from workloads import mlp_with, scenario

import fedwitness
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics

KILLS = 20
STATEFUL = {
    "rounds": 40,
    "clients": {"count": 8, "per_round": 6},
    "server": {"aggregator": "foolsgold"},
    "defenses": ["adaptive-clip"],
    "attacks": [
        {"name": "stale-update", "clients": ["client-0"]},
        {"name": "alie", "clients": ["client-1", "client-2"], "z": 1},
        {"name": "nlafl", "clients": ["client-5", "client-6", "client-7"], "count": 1, "watch": 3, "reset": True},
    ],
    "report": False,
}


def clients(data: str, scratch: Path) -> None:
    print("| Enrolled | A round | Whole run, s | A round, s | Memory, MiB | Updates lost | Disk, MB | Estimate, MB |")
    print("|---|---|---|---|---|---|---|---|")
    for count, per_round, samples in (100, 100, 60), (1000, 1000, 60), (10_000, 100, 6):
        settings = mlp_with(data, rounds=5, count=count, per_round=per_round, samples=samples)
        command = run_command(settings, out := scratch / "run")
        memory = peak_memory(command)
        shutil.rmtree(out)
        whole, a_round = time_server(command, out, settings["rounds"])
        lost = sum(per_round - row["included"] for row in read_metrics(RunFolder(out)).values())
        disk = sum({(status := path.stat()).st_ino: 512 * status.st_blocks for path in out.rglob("*")}.values())
        estimate = json.loads((out / "summary.json").read_text())["disk_estimate"]
        figures = f"{whole:.1f} | {a_round.wall:.2f} | {memory:.0f} | {lost} | {disk / 1e6:.0f} | {estimate / 1e6:.0f}"
        print(f"| {count:,} | {per_round:,} | {figures} |", flush=True)
        shutil.rmtree(out)


def rounds(data: str, scratch: Path) -> None:
    memory: dict[int, list[float]] = {}

    def watch(mebibytes: float) -> None:
        with suppress(FileNotFoundError):
            memory.setdefault((scratch / "500/metrics.csv").read_bytes().count(b"\n") - 1, []).append(mebibytes)

    for count in 50, 500:
        seconds_of(run_command(scenario("mlp", data) | {"rounds": count}, scratch / str(count)), watch)
    early, late = (
        statistics.median(value for number in near for value in memory.get(number, []))
        for near in (range(45, 56), range(488, 499))
    )
    print(f"Memory at round 50: {early:.0f} MiB; at round 500: {late:.0f} MiB; ratio {late / early:.3f}")
    for count in 50, 500:
        audit = [*FEDWITNESS, "audit", str(scratch / str(count))]
        print(f"The audit of {count} rounds: {peak_memory(audit):.0f} MiB, {seconds_of(audit):.2f} s", flush=True)


def kills(data: str, scratch: Path) -> None:
    """Each run is killed once, all its processes at a stroke, at its own twentieth of the unbroken run's time."""
    with subprocess.Popen(
        run_command(STATEFUL, unbroken := scratch / "unbroken"), stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ):
        _await(unbroken / "scenario.yaml")
        started = time.monotonic()
        _await(unbroken / "summary.json")
        seconds = time.monotonic() - started
    expected, rng, equal, valid, places = fedwitness.resume(unbroken).final_model, random.Random(0), 0, 0, []
    for number in range(KILLS):
        out = scratch / str(number)
        with subprocess.Popen(run_command(STATEFUL, out), stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as run:
            _await(out / "scenario.yaml")
            time.sleep(0.95 * seconds * (number + rng.random()) / KILLS)
            for launcher in psutil.Process(run.pid).children():
                os.killpg(launcher.pid, signal.SIGKILL)
            run.kill()
        places.append("complete" if (out / "summary.json").exists() else len(read_metrics(RunFolder(out))))
        equal += fedwitness.resume(out).final_model == expected
        valid += fedwitness.audit(out).verdict == "valid"
        shutil.rmtree(out)
    print(f"{KILLS} kills, after these rounds: {places}\n{equal} equal final digests, {valid} valid audits")


def _await(path: Path) -> None:
    while not path.exists():
        time.sleep(0.005)


PARTS = {"clients": clients, "rounds": rounds, "kills": kills}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the files of Fashion-MNIST")
    parser.add_argument("--part", choices=PARTS, action="append")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    for part in options.part or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](str(options.data.absolute()), Path(folder))
