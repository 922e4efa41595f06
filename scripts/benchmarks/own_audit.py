"""What the silos' own audits add to a deployed round, and whether that grows with the history. Give it an idle machine.

Usage: python scripts/benchmarks/own_audit.py FOLDER_WITH_FASHION_MNIST [--silos N] [--rounds N] [--repeats N]
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import Cost, Failed, emptied, spread
from silos import time_silos
from workloads import mlp_with

import fedwitness

_LONGER = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--silos", type=int, default=2)
    parser.add_argument("--samples", type=int, default=6000, help="of each silo")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Rounds | Without audits, s | With, s | Time, ratio | CPU for each silo's audit, ms a round |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for rounds in options.rounds, _LONGER * options.rounds:
            pairs = [_pair(options, rounds, Path(scratch)) for _ in range(options.repeats)]
            columns = (
                spread([off.wall for off, _ in pairs], 3),
                spread([on.wall for _, on in pairs], 3),
                spread([on.wall / off.wall for off, on in pairs]),
                spread([1000 * (on.cpu - off.cpu) / options.silos for off, on in pairs], 0),
            )
            print(f"| {rounds} | {' | '.join(columns)} |", flush=True)


def _pair(options: argparse.Namespace, rounds: int, scratch: Path) -> tuple[Cost, Cost]:
    """Return the cost of a secure round without and with the audits. The CPU time is that of all roles together."""
    count = options.silos
    settings = mlp_with(
        str(options.data.absolute()), rounds=rounds, count=count, per_round=count, samples=options.samples
    )
    off, on = emptied(scratch / "off"), emptied(scratch / "on")
    costs = [time_silos(settings, folder, is_secure=True, audits=folder == on).round for folder in (off, on)]
    if len({json.loads((folder / "server/summary.json").read_text())["final_model"] for folder in (off, on)}) > 1:
        raise Failed("the audits changed the final model")
    if (report := fedwitness.audit(on / "client-0")).verdict != "valid" or report.checked["rounds"] != rounds:
        raise Failed(f"a silo's folder audits as {report.verdict}, with {report.checked['rounds']} rounds")
    return costs[0], costs[1]


if __name__ == "__main__":
    main()
