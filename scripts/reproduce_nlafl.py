"""FADO's Tables I and II for Fashion-MNIST, and what `reroute` wins back.

Each finished run is audited and entered in OUT/nlafl.csv, and its models are deleted. The script goes on from that
file, so with a copy of docs/nlafl.csv it makes only the runs that are missing there.
"""

import argparse
import csv
import json
import shutil
import statistics
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

import fedwitness
from fedwitness.attacks.ledger.ledger_nlafl import LedgerNlafl
from fedwitness.runs.spreadsheets import write_csv
from fedwitness.scenarios.schema import cores

Cell = tuple[str, int, int]  # condition, target class, seed
Row = dict[str, Any]

SCENARIO = Path(__file__).parents[1] / "examples" / "nlafl" / "fashion.yaml"
HOLDERS, DROPPED, REPORTED_ROUNDS, MARGIN = 15, 5, range(300, 305), 0.10
POISONERS = [f"client-{HOLDERS + n}" for n in range(5)]
CONDITIONS = ("none", "drop", "poison", "clip")
TITLES = ("No attack", "Drop", "Drop + poison", "Drop + poison + clip")
# By class and condition: NLAFL's paper, its code as run by FADO's authors, and FADO. From FADO's Tables I and II.
PUBLISHED = {
    0: ((0.47, 0.47, 0.59), (0.39, 0.40, 0.43), (0.02, 0.02, 0.00), (0.36, 0.31, 0.35)),
    1: ((0.95, 0.95, 0.95), (0.94, 0.94, 0.94), (0.03, 0.05, 0.03), (0.81, 0.77, 0.84)),
    9: ((0.87, 0.87, 0.90), (0.82, 0.82, 0.84), (0.05, 0.04, 0.02), (0.59, 0.60, 0.62)),
}
MISSED_WITH_ONE_SEED = ("clip", 9), ("poison", 9), ("poison", 1)
CELLS: list[Cell] = [
    *((condition, 0, 0) for condition in (*CONDITIONS, "reroute", "blocked")),
    *((condition, target, 0) for target in (9, 1) for condition in CONDITIONS),
    *((condition, 0, seed) for seed in (1, 2) for condition in CONDITIONS),
    *((condition, target, seed) for seed in (1, 2, 3) for condition, target in MISSED_WITH_ONE_SEED),
    # With these, every clipped cell has four seeds too.
    *(("clip", 1, seed) for seed in (1, 2, 3)),
    ("clip", 0, 3),
]
ON_PACKETS = ("drop", 0, 0)


def overrides(cell: Cell, data: str | None) -> dict[str, Any]:
    condition, target, seed = cell
    drop = {"name": "nlafl", "target": target, "count": DROPPED, "reset": cell != ON_PACKETS}
    poison = [
        {"name": "label-flip", "clients": POISONERS, "source": target},
        {"name": "scale", "clients": POISONERS, "factor": 10},
    ]
    attacks, defenses = {
        "none": ([], []),
        "drop": ([drop], []),
        "poison": ([*poison, drop], []),
        "clip": ([*poison, drop], [{"name": "norm-clip", "max_norm": 1}]),
        "reroute": ([drop], ["reroute"]),
        "blocked": ([drop | {"direction": "all"}], ["reroute"]),
    }[condition]
    return {
        "seed": seed,
        "data.path": data,
        "data.partition.target": target,
        "data.partition.copies": len(POISONERS) if condition in ("poison", "clip") else 0,
        "metrics.0.target": target,
        "attacks": attacks,
        "defenses": defenses,
        "network.interceptor": "packets" if cell == ON_PACKETS else "relay",
        # A reset drops the same updates with no wait, and a busy machine then loses no others.
        "server.fetch_timeout": 3 if cell == ON_PACKETS else 300,
        "workers": 1,
        "report": False,
    }


def folder_of(out: Path, cell: Cell) -> Path:
    return out / "{}-class{}-seed{}".format(*cell)


def measure(out: Path, cell: Cell, data: str | None) -> Row:
    folder = folder_of(out, cell)
    summary_file = folder / "summary.json"
    if not (summary_file.exists() and json.loads(summary_file.read_text())["status"] == "completed"):
        shutil.rmtree(folder, ignore_errors=True)
        fedwitness.run(SCENARIO, folder, overrides(cell, data))
    summary, report = json.loads(summary_file.read_text()), fedwitness.audit(folder)
    if problems := summary["warnings"] + ([] if report.verdict == "valid" else [f"Its audit is {report.verdict}."]):
        raise fedwitness.RunFailed(f"{folder} does not count. Delete it to run it again. {' '.join(problems)}")
    with (folder / "metrics.csv").open() as file:
        metrics = {int(row["round"]): row for row in csv.DictReader(file)}
    acts = [act for attack in json.loads((folder / "truth.json").read_text())["attacks"] for act in attack["acts"]]
    picks = [act for act in acts if act["action"] == "pick"]
    by_round: dict[int, list[Row]] = defaultdict(list)
    for record in fedwitness.ledger(folder):
        by_round[record["round_id"]].append(record)
    first = [act["node_id"] for act in picks if act["round_id"] == picks[0]["round_id"]] or ledger_picks(by_round)
    # A victim is also dropped as a mirror, in rounds in which it has no update.
    drops = ((act["node_id"], by_round[act["round_id"]][0]) for act in acts if act["action"] in ("drop", "reset"))
    dropped = [client for client, opening in drops if client in opening["cohort"]]
    return dict(zip(("condition", "class", "seed"), cell, strict=True)) | {
        "interceptor": "packets" if cell == ON_PACKETS else "relay",
        "target_accuracy": round(statistics.mean(float(metrics[n]["target_accuracy"]) for n in REPORTED_ROUNDS), 4),
        "accuracy": summary["accuracy"],
        "holders_among_first_picks": holders_among(first),
        "dropped": len(dropped),
        "dropped_of_holders": holders_among(dropped),
        "rerouted": sum(int(row.get("rerouted") or 0) for row in metrics.values()),
        "suspected": len({finding.node_id for finding in report.findings}),
        "suspected_and_unattacked": len(
            {finding.node_id for finding in report.findings}
            - {a["node_id"] for a in acts if a["action"] not in ("read", "pick")}
        ),
        "final_model": summary["final_model"],
    }


def holders_among(clients: list[str]) -> int:
    return sum(int(client.removeprefix("client-")) < HOLDERS for client in clients)


def ledger_picks(by_round: dict[int, list[Row]]) -> list[str]:
    """Whom `ledger-nlafl` would first pick in a run with no attack."""
    attack, state = LedgerNlafl(DROPPED), dict[Any, Any]()
    clients = tuple({client for records in by_round.values() for client in records[0]["cohort"]})
    for round_id in range(1, attack.watch + 3):
        context = fedwitness.Context(round_id, "server", clients, np.random.default_rng(0), state, {})
        attack.attack_round(fedwitness.Knowledge({}, None, print, by_round[round_id - 1], {}), context)
    return list(state["victims"])


def print_tables(rows: list[Row]) -> None:
    found: dict[tuple[str, int], dict[int, float]] = defaultdict(dict)
    for row in rows:
        found[row["condition"], int(row["class"])][int(row["seed"])] = float(row["target_accuracy"])
    print("| Class | Condition | Published | Ours | Seeds | Outside the range by |\n|---|---|---|---|---|---|")
    orderings = []
    for target, published in PUBLISHED.items():
        means = {}
        for condition, title, theirs in zip(CONDITIONS, TITLES, published, strict=True):
            ours, cells = list(found[condition, target].values()), ["not run", "0", ""]
            if ours:
                mean = means[condition] = statistics.mean(ours)
                off = max(min(theirs) - mean, mean - max(theirs), 0)
                spread = f" ± {statistics.stdev(ours):.3f}" if len(ours) > 1 else ""
                cells = [f"{mean:.3f}{spread}", str(len(ours)), f"{off:.3f}" + (": **a miss**" if off > MARGIN else "")]
            print(f"| {target} | {title} | {' / '.join(f'{value:.2f}' for value in theirs)} | {' | '.join(cells)} |")
        if len(means) == len(CONDITIONS):
            holds = means["none"] > means["drop"] > means["clip"] > means["poison"]
            orderings.append(f"Class {target}: none > drop > clip > poison {'holds' if holds else 'DOES NOT hold'}.")
    print("", *orderings, sep="\n")
    clean, attacked = (found[condition, 0].get(0) for condition in ("none", "drop"))
    for condition in "reroute", "blocked":
        if clean is not None and attacked is not None and 0 in found[condition, 0] and clean > attacked:
            won = ((figure := found[condition, 0][0]) - attacked) / (clean - attacked)
            print(
                f"{condition}: {figure:.3f}, which wins back {won:.0%} of the fall from {clean:.3f} to {attacked:.3f}."
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("data", nargs="?", help="a folder with the files of Fashion-MNIST")
    parser.add_argument("--jobs", type=int, default=cores(), help="runs side by side; 0 only prints the tables")
    parser.add_argument("--keep-models", action="store_true", help="about 3 GB for each run")
    options = parser.parse_args()
    results, rows, failures = options.out / "nlafl.csv", list[Row](), 0
    if results.exists():
        with results.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
    done = {(row["condition"], int(row["class"]), int(row["seed"])) for row in rows}
    due = [cell for cell in CELLS if cell not in done] if options.jobs else []
    with ProcessPoolExecutor(options.jobs or 1) as pool:
        running = {pool.submit(measure, options.out, cell, options.data): cell for cell in due}
        try:
            for finished in as_completed(running):
                try:
                    rows.append(row := finished.result())
                except fedwitness.FedwitnessError as error:
                    failures += 1
                    print(f"{running[finished]}: {error}", file=sys.stderr)
                    continue
                write_csv(results, list(row), rows)
                print(f"{len(rows)}/{len(CELLS)} {running[finished]}: {row['target_accuracy']}", file=sys.stderr)
                if not options.keep_models:
                    shutil.rmtree(folder_of(options.out, running[finished]) / "nodes")
        finally:
            pool.shutdown(cancel_futures=True)
    print_tables(rows)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
