"""The accuracy figures in the docs: python scripts/measure_accuracy.py [FOLDER WITH MNIST]"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fedwitness

SEEDS = (0, 1, 2)


def main(mnist: str | None, scratch: Path) -> None:
    started = time.monotonic()
    command = [sys.executable, "-m", "fedwitness", "demo", "--out", str(scratch / "shown")]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.monotonic() - started
    print(f"demo: accuracy {fedwitness.demo(scratch / 'demo').accuracy:.4f}, whole command {seconds:.1f} s")

    print("seed  two clients, round 2  two clients, round 5  one client, round 5  gap")
    for seed in SEEDS:
        scenario = {"seed": seed, "data": {"name": "mnist", "path": mnist}}
        two, one = (fedwitness.run(scenario, scratch / f"{seed}-{n}", {"clients.count": n}) for n in (2, 1))
        figures = two.metrics[1]["accuracy"], two.accuracy, one.accuracy, one.accuracy - two.accuracy
        print(seed, *(f"{figure:.4f}" for figure in figures), sep="  ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if len(sys.argv) > 1 else None, Path(folder))
