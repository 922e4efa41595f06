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

from fedwitness import debug
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from fedwitness.scenarios.schema import cores

COMMAND = [sys.executable, "-m", "fedwitness"]
SETTINGS = ["model=cnn", "clients.count=10", "clients.epochs=2", "data.samples_per_client=400", "report=false"]


def timed(folder: Path, rounds: int, is_attached: bool) -> tuple[float, float]:
    """The rounds' seconds, and the processor time that the debugger took in them."""
    command = [
        *COMMAND,
        "run",
        "demo",
        "--out",
        str(folder),
        *(f"--set={key}" for key in (*SETTINGS, f"rounds={rounds}")),
    ]
    spent = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
        while is_attached and not RunFolder(folder).private.exists() and run.poll() is None:
            time.sleep(0.02)
        if is_attached:
            with debug(folder) as debugger:
                debugger.break_at(condition="accuracy < 0")
                debugger.next()
                started = time.process_time()
                debugger.cont()
                spent = time.process_time() - started
    if run.returncode:
        raise SystemExit(f"the run in {folder} failed")
    return sum(row["seconds"] or 0 for number, row in read_metrics(RunFolder(folder)).items() if number > 1), spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    ratios, shares = [], []
    for turn in range(options.turns):
        with tempfile.TemporaryDirectory() as scratch:
            order = (False, True) if turn % 2 else (True, False)
            runs = {attached: timed(Path(scratch, str(attached)), options.rounds, attached) for attached in order}
        (alone, _), (attached, spent) = runs[False], runs[True]
        ratios.append(attached / alone)
        shares.append(spent / (cores() * attached))
        print(f"alone {alone:.2f} s, attached {attached:.2f} s, the debugger {spent:.3f} s", file=sys.stderr)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"Attached against alone: {statistics.fmean(ratios):.4f}, with a standard error of {error:.4f}")
    print(f"The debugger's share of the machine's processor time: {statistics.fmean(shares):.2%}")


if __name__ == "__main__":
    main()
