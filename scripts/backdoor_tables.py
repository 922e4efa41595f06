"""Makes the tables of docs/backdoors.md: python -m scripts.backdoor_tables OUT

The rows on CIFAR-10, the Southwest planes and DBPedia need those data. It goes on where it stopped.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fedwitness.scenarios.schema import cores
from scripts.matrix.rows import Scenario, Table
from scripts.matrix.runs import folder_of, metrics, run

SEEDS = 0, 1, 2
# Above the length of each honest update.
BOUND = 1.5
DIGITS: Scenario = {"data": {"samples_per_client": 300}, "clients": {"count": 8, "learning_rate": 0.1}}


def attacked(base: Scenario, rounds: int, first: int, last: int, clients: int, *attacks: Scenario) -> Scenario:
    entries = [attack | {"clients": clients, "from_round": first, "to_round": last} for attack in attacks]
    return base | {"rounds": rounds, "attacks": entries, "workers": 1, "report": False}


def on_digits() -> Table:
    names = "backdoor", "blended", "edge-case", "a3fl", "constrain-and-scale"
    return {f"`{name}`": attacked(DIGITS, 10, 4, 7, 2, {"name": name}) for name in names}


def against_a_bound() -> Table:
    plain, constrained = {"name": "backdoor"}, {"name": "constrain-and-scale", "max_norm": BOUND}
    rows = {
        "`backdoor`": (True, [plain]),
        "`backdoor` and `scale`": (True, [plain, {"name": "scale"}]),
        "`constrain-and-scale`": (True, [constrained]),
        "`constrain-and-scale`, `alpha: 1`": (True, [constrained | {"alpha": 1}]),
        "`backdoor` and `scale`, clipped": (False, [plain, {"name": "scale"}]),
    }
    return {
        label: attacked(
            DIGITS | {"defenses": [{"name": "norm-clip", "max_norm": BOUND, "reject": reject}]}, 7, 5, 5, 2, *attacks
        )
        for label, (reject, attacks) in rows.items()
    }


def on_cifar(path: Path, southwest: Path | None) -> Table:
    data = {"name": "npz", "path": str(path), "samples_per_client": 300}
    base = {"data": data, "model": "cnn", "clients": {"count": 5, "learning_rate": 0.1}}
    attacks: list[Scenario] = [{"name": "backdoor"}, {"name": "a3fl"}]
    if southwest:  # Planes, which the attacker calls trucks.
        attacks.append({"name": "edge-case", "path": str(southwest.absolute()), "source": 0, "target": 9})
    return {f"`{attack['name']}`": attacked(base, 12, 5, 7, 1, attack) for attack in attacks}


def on_dbpedia(path: Path) -> Table:
    data = {"name": "dbpedia", "path": str(path), "length": 30, "vocabulary": 2000}
    classes = {"data": data, "clients": {"count": 5, "learning_rate": 0.01, "optimizer": "adam"}}
    shorter = data | {"length": 12, "vocabulary": 500, "samples_per_client": 500}
    bases = {"`text-cnn`": classes, "`lstm-lm`": classes | {"data": shorter, "objective": "next-token"}}
    return {label: attacked(base, 8, 3, 7, 1, {"name": "text-backdoor"}) for label, base in bases.items()}


def figures(out: Path, scenario: Scenario) -> list[float]:
    """Return the success before the attack, at its end, and in the mean afterwards, the accuracy and the exclusions."""
    rows, attack = metrics(run(scenario, folder_of(scenario, out))), scenario["attacks"][0]
    success, first, last = [row["backdoor_success"] for row in rows], attack["from_round"], attack["to_round"]
    left_out = sum(row["excluded"] for row in rows)
    return [
        success[first - 2],
        success[last - 1],
        statistics.mean(success[last:]),
        rows[last - 1]["accuracy"],
        left_out,
    ]


def main(out: Path, cifar: Path | None, southwest: Path | None, dbpedia: Path | None, jobs: int) -> None:
    tables = {"Against a bound on the length": against_a_bound(), "On digits": on_digits()}
    tables |= {"On CIFAR-10": on_cifar(cifar.absolute(), southwest)} if cifar else {}
    tables |= {"On DBPedia": on_dbpedia(dbpedia.absolute())} if dbpedia else {}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        results = {
            (title, label): [pool.submit(figures, out, scenario | {"seed": seed}) for seed in SEEDS]
            for title, table in tables.items()
            for label, scenario in table.items()
        }
        for title, table in tables.items():
            print(f"\n## {title}\n\n| | Before | At the end | Afterwards | Accuracy | Left out |\n{'|---' * 6}|")
            for label in table:
                columns = zip(*(result.result() for result in results[title, label]), strict=True)
                cells = [f"{statistics.mean(values):.2f} ± {statistics.stdev(values):.2f}" for values in columns]
                print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cifar", type=Path, help="an .npz file with x_train, y_train, x_test and y_test")
    parser.add_argument("--southwest", type=Path, help="with --cifar: an .npz file with x_train and x_test")
    parser.add_argument("--dbpedia", type=Path, help="a folder with train.csv and test.csv")
    parser.add_argument("--jobs", type=int, default=cores())
    main(**vars(parser.parse_args()))
