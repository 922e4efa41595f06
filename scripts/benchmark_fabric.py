"""Fabric's cost over the embedded ledger, both measured in turn: python scripts/benchmark_fabric.py"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fedwitness

REPEATS = 3
ROUNDS = 20
WORKLOADS = {
    "10 clients, all in each round": {"count": 10},
    "100 clients, 10 in each round": {"count": 100, "per_round": 10},
}


def network(command: str, folder: Path) -> float:
    started = time.monotonic()
    arguments = [sys.executable, "-m", "fedwitness", "network", command, "--dir", str(folder)]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def main(scratch: Path) -> None:
    ready = []
    for repeat in range(REPEATS):
        ready.append(network("up", scratch / f"network-{repeat}"))
        network("down", scratch / f"network-{repeat}")
    print(f"Seconds, as the median and range of {REPEATS} repeats.\nnetwork up: {spread(ready)}")

    for number, (name, clients) in enumerate(WORKLOADS.items()):
        seconds: dict[str, list[float]] = {"embedded": [], "fabric": []}
        digests = set()
        for repeat in range(REPEATS):
            for ledger, means in seconds.items():
                scenario = {"rounds": ROUNDS, "clients": clients, "ledger": ledger, "report": False}
                result = fedwitness.run(scenario, scratch / f"{number}-{repeat}-{ledger}")
                means.append(statistics.mean(row["seconds"] for row in result.metrics))
                digests.add(result.final_model)
        if len(digests) != 1:
            raise SystemExit("the runs did not all give the same model")
        pairs = list(zip(seconds["embedded"], seconds["fabric"], strict=True))
        print(f"a round, {name}")
        print(f"  embedded {spread(seconds['embedded'])}\n  fabric   {spread(seconds['fabric'])}")
        print(f"  longer by {spread([f - e for e, f in pairs])}; ratio {spread([f / e for e, f in pairs])}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
