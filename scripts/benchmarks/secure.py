"""Measures what secure aggregation adds to a round, here and in Flower. `scripts/benchmark --secure` runs it."""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from measuring import Cost, against, round_costs, run_command, seconds_of, spread, time_run
from peers import Peers, export_plan
from workloads import HERE, scenario

from fedwitness.runs.folder import RunFolder
from fedwitness.runs.results import read_metrics

OF_FLOWERS_COST, OF_A_PLAIN_ROUND = 0.5, 1.25
# With more clients than this, a round with all shares takes Flower minutes.
FEW_SHARES = 11
# A sum that went wrong would undo the training, by far more than this.
SAME_ACCURACY = 0.03

Table = tuple[list[str], list[str]]


def own_rounds(settings: dict[str, Any], steady: int, repeats: int, scratch: Path) -> tuple[list[Cost], list[Cost]]:
    """Return the mean cost of a steady round in each plain run and in each secure one. They take turns."""
    costs: dict[bool, list[Cost]] = {False: [], True: []}
    out, accuracies = scratch / "run", []
    for is_secure in [False, True] * repeats:
        costs[is_secure].append(time_run(settings | {"rounds": steady + 1, "secure_aggregation": is_secure}, out).round)
        accuracies.append(read_metrics(RunFolder(out))[steady + 1]["accuracy"])
        shutil.rmtree(out)
    if max(accuracies) - min(accuracies) > SAME_ACCURACY:
        raise SystemExit(f"the plain and the secure runs did not reach the same accuracy: {accuracies}")
    return costs[False], costs[True]


def flower_rounds(options: argparse.Namespace, plan: Path, rounds: dict[int, int], scratch: Path) -> dict[int, Cost]:
    """Return the mean cost of a round by its number of shares, given how many `rounds` to run with each."""
    # Two rounds warm up Ray and SecAgg+. The one at the end keeps the processes alive until they are measured.
    warm_up = [0, 3]
    schedule = [shares for shares, count in rounds.items() for _ in range(count)]
    (result := scratch / "flower").unlink(missing_ok=True)
    script = *Peers(options.environment).program("python"), HERE / "on_flower_secure.py"
    costs = round_costs([*script, plan, result, *warm_up, *schedule, 0], result, patience=options.patience)[
        len(warm_up) - 1 :
    ]
    accuracies = list(map(float, result.read_text().split()))
    if min(accuracies) < accuracies[0] - SAME_ACCURACY:
        raise SystemExit(f"Flower's model got worse: {accuracies}")
    if len(costs) < len(schedule):
        raise SystemExit(f"Flower stopped after {len(costs)} of {len(schedule)} rounds. Raise --patience.")
    return {shares: mean([c for s, c in zip(schedule, costs, strict=False) if s == shares]) for shares in rounds}


def against_flower(options: argparse.Namespace, clients: int, scratch: Path) -> Table:
    settings, is_large = scenario("mlp", options.data) | {"clients": {"count": clients}}, clients > FEW_SHARES
    plain, secure = own_rounds(settings, options.rounds or (2 if is_large else 12), options.repeats, scratch)
    rounds = {0: 3, FEW_SHARES: 2, clients: 1} if is_large else {0: 12, clients: 8}
    seconds_of(run_command(settings | {"rounds": 1}, scratch / "run"))
    plan = export_plan(scratch / "run", scratch / "plan").folder
    flower = flower_rounds(options, plan, {s: min(n, options.rounds or n) for s, n in rounds.items()}, scratch)
    name, flower_plain = f"`mlp`, {clients} clients", flower.pop(0)
    figures = [
        row(name, "fedwitness, plain", plain),
        row(name, "fedwitness, secure", secure),
        row(name, "Flower, plain", [flower_plain]),
        *(row(name, f"Flower, SecAgg+ with {shares} shares", [cost]) for shares, cost in flower.items()),
    ]
    ratios = []
    for shares, cost in flower.items():
        for n, kind in enumerate(("time", "CPU time")):
            added = [(s[n] - p[n]) / (cost[n] - flower_plain[n]) for p, s in zip(plain, secure, strict=True)]
            what = f"{name}, added {kind} ÷ Flower's with {shares} shares{', at most' if cost.is_cut_short else ''}"
            ratios.append(ratio(what, added, OF_FLOWERS_COST if shares == clients and kind == "time" else None))
    return figures, ratios


def against_plain(options: argparse.Namespace, scratch: Path) -> Table:
    plain, secure = own_rounds(scenario("cnn", options.data), options.rounds or 5, options.repeats, scratch)
    pairs = list(zip(plain, secure, strict=True))
    return [row("`cnn`", "fedwitness, plain", plain), row("`cnn`", "fedwitness, secure", secure)], [
        ratio("`cnn`, a secure round's time ÷ a plain one's", [s.wall / p.wall for p, s in pairs], OF_A_PLAIN_ROUND),
        ratio("`cnn`, a secure round's CPU time ÷ a plain one's", [s.cpu / p.cpu for p, s in pairs], None),
    ]


def mean(costs: Sequence[Cost]) -> Cost:
    wall, cpu, is_cut_short = zip(*costs, strict=True)
    return Cost(statistics.fmean(wall), statistics.fmean(cpu), any(is_cut_short))


def row(workload: str, who: str, costs: Sequence[Cost]) -> str:
    wall, cpu, is_cut_short = zip(*costs, strict=True)
    cells = (spread(values, 3) for values in (wall, cpu))
    return f"| {workload} | {who} | {' | '.join('over ' * any(is_cut_short) + cell for cell in cells)} |"


def ratio(name: str, values: Sequence[float], bar: float | None) -> str:
    return against(name, values, bar, 3)


def part(text: str) -> str | int:
    if text == "cnn" or (text.isdigit() and 4 <= int(text) <= 100):
        return text if text == "cnn" else int(text)
    raise argparse.ArgumentTypeError("give cnn, or a number of clients from 4 to 100")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark --secure")
    parser.add_argument("--environment", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "data", type=lambda path: str(Path(path).absolute()), help="a folder with the files of Fashion-MNIST"
    )
    parser.add_argument("--part", type=part, action="append", help="cnn, or a number of clients (10, 100 and cnn)")
    parser.add_argument("--repeats", type=int, default=3, help="pairs of a plain and a secure run of fedwitness (3)")
    parser.add_argument("--rounds", type=int, help="measure only this many rounds of each kind")
    parser.add_argument("--patience", type=float, default=45, help="seconds after which a round of Flower is cut (45)")
    options = parser.parse_args()
    for name in options.part or (10, 100, "cnn"):
        with tempfile.TemporaryDirectory() as folder:
            if name == "cnn":
                figures, ratios = against_plain(options, Path(folder))
            else:
                figures, ratios = against_flower(options, name, Path(folder))
        print("| Workload | | A round, s | Its CPU time, s |\n|---|---|---|---|", *figures, sep="\n")
        print("\n| Ratio | Measured | Bar | |\n|---|---|---|---|", *ratios, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
