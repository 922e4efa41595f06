"""What scripts/benchmark runs: fedwitness, Flower and a bare loop take turns at each workload."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from measuring import FEDWITNESS, against, peak_memory, run_command, seconds_of, spread
from workloads import WORKLOADS, scenario

from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics
from fedwitness.runs.timeline import Timeline

HERE = Path(__file__).parent
BARS = {"cnn": {"Bare loop": 1.3, "Flower": 0.4}, "mlp": {"Bare loop": 2.5, "Flower": 0.5}}
# All start from the same model, but each draws its own shares, cohorts and batches.
SAME_ACCURACY = 0.03


def compare(name: str, flower: str, data: str, repeats: int, scratch: Path) -> tuple[list[str], list[str]]:
    out, first, result = scratch / "run", scratch / "first.npz", scratch / "result.json"
    commands = {
        "fedwitness": run_command(scenario(name, data), out),
        "Flower": [flower, str(HERE / "on_flower.py"), name, data, str(first), str(result)],
        "Bare loop": [sys.executable, str(HERE / "bare_loop.py"), name, data, str(first), str(result)],
    }
    whole, a_round, accuracy, audit = defaultdict(list), defaultdict(list), defaultdict(list), []
    memory = {"fedwitness": peak_memory(commands["fedwitness"])}  # These runs warm the caches too.
    timeline = Timeline.read(RunFolder(out))
    np.savez(first, *timeline.load(timeline.round(1).global_record.record.sha256, "server").values())
    memory |= {who: peak_memory(commands[who]) for who in BARS[name]}
    for _ in range(repeats):
        shutil.rmtree(out)
        for who, command in commands.items():
            result.unlink(missing_ok=True)
            whole[who].append(seconds_of(command))
            if who == "fedwitness":
                rows = list(read_metrics(RunFolder(out)).values())
                found = {"accuracy": rows[-1]["accuracy"], "rounds": [row["seconds"] for row in rows]}
                audit.append(seconds_of([*FEDWITNESS, "audit", str(out)]) / whole[who][-1])
            else:
                found = json.loads(result.read_text())
            a_round[who].append(statistics.median(found["rounds"][1:]))
            accuracy[who].append(found["accuracy"])
    shutil.rmtree(out)
    usual = {who: statistics.median(values) for who, values in accuracy.items()}
    if max(usual.values()) - min(usual.values()) > SAME_ACCURACY:
        raise SystemExit(f"on {name} they did not reach the same accuracy: {usual}")

    def ratios(figures: dict[str, list[float]], other: str) -> list[float]:
        return [ours / theirs for ours, theirs in zip(figures["fedwitness"], figures[other], strict=True)]

    return [
        f"| `{name}` | {who} | {spread(whole[who], 1)} | {statistics.median(a_round[who]):.3f} | {memory[who]:.0f} "
        f"| {usual[who]:.3f} |"
        for who in commands
    ], [
        *(against(f"`{name}`, whole run ÷ {other}", ratios(whole, other), bar) for other, bar in BARS[name].items()),
        against(f"`{name}`, a round ÷ Flower", ratios(a_round, "Flower"), 1),
        against(f"`{name}`, memory ÷ Flower", [memory["fedwitness"] / memory["Flower"]], 0.6),
        *([against("`fedwitness audit` ÷ the `cnn` run", audit, 0.2)] if name == "cnn" else []),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark")
    parser.add_argument("flower", help=argparse.SUPPRESS)
    parser.add_argument("data", type=Path, help="a folder with the files of Fashion-MNIST")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = str(options.data.absolute())
        tables = [compare(name, options.flower, data, options.repeats, Path(scratch)) for name in WORKLOADS]
    print("| Workload | | Whole run, s | A round, s | Memory, MiB | Accuracy |\n|---|---|---|---|---|---|")
    print(*(row for figures, _ in tables for row in figures), sep="\n")
    print("\n| Ratio | Measured | Bar | |\n|---|---|---|---|")
    print(*(row for _, ratios in tables for row in ratios), sep="\n")


if __name__ == "__main__":
    main()
