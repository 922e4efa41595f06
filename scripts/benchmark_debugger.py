"""How much a debugger that follows a live run, with a breakpoint on accuracy, slows it.

In each turn, one run has no debugger and one has, in changing order. The first round is left out of the time.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fedwitness.results import read_metrics
from fedwitness.run_folder import RunFolder

COMMAND = [sys.executable, "-m", "fedwitness"]
SETTINGS = ["model=cnn", "clients.count=10", "clients.epochs=2", "data.samples_per_client=400", "report=false"]


def timed(folder: Path, rounds: int, is_attached: bool) -> float:
    settings = [f"--set={setting}" for setting in (*SETTINGS, f"rounds={rounds}")]
    with subprocess.Popen(
        [*COMMAND, "run", "demo", "--out", folder, *settings], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as run:
        while is_attached and not RunFolder(folder).private.exists() and run.poll() is None:
            time.sleep(0.02)
        if is_attached:
            script = "-c", "break if accuracy < 0", "-c", "continue"
            subprocess.run([*COMMAND, "debug", folder, *script], stdout=subprocess.DEVNULL, check=True)
    if run.returncode:
        raise SystemExit(f"the run in {folder} failed")
    return sum(row["seconds"] or 0 for number, row in read_metrics(RunFolder(folder)).items() if number > 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    ratios = []
    for turn in range(options.turns):
        with tempfile.TemporaryDirectory() as scratch:
            order = (False, True) if turn % 2 else (True, False)
            seconds = {attached: timed(Path(scratch, str(attached)), options.rounds, attached) for attached in order}
        ratios.append(seconds[True] / seconds[False])
        print(f"alone {seconds[False]:.2f} s, attached {seconds[True]:.2f} s", file=sys.stderr)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"Attached against alone: {statistics.fmean(ratios):.4f}, with a standard error of {error:.4f}")


if __name__ == "__main__":
    main()
