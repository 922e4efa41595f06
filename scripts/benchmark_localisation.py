"""Both methods of localisation: in the shape of FedDebug's table, and on Fashion-MNIST under more kinds of fault.

Each finished run is scored into OUT/NAME.json and then deleted, so the script goes on where it stopped.
"""

import argparse
import json
import shutil
import statistics
import sys
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import fedwitness
from fedwitness.scenarios.schema import cores

Scenario = Scored = dict[str, Any]

# By round, after one that is clean: how many clients are faulty, and their share of wrong labels.
SCHEDULE = {2: (5, 1.0), 3: (7, 1.0), 4: (5, 0.7), 5: (7, 0.7)}
# Gill et al., for ResNet-50 and DenseNet-121 at a noise rate of 1: 5 faults, then 7.
PUBLISHED = {
    (30, "resnet", "cifar10"): (100, 100),
    (30, "resnet", "femnist"): (98, 97.1),
    (30, "densenet", "cifar10"): (100, 100),
    (30, "densenet", "femnist"): (100, 100),
    (50, "resnet", "cifar10"): (54, 57.1),
    (50, "resnet", "femnist"): (60, 62.9),
    (50, "densenet", "cifar10"): (100, 100),
    (50, "densenet", "femnist"): (100, 95.7),
}
SPLITS = {"IID": "iid", "Dirichlet 0.5": {"name": "dirichlet", "alpha": 0.5}}
FAULTS: dict[str, Scenario | None] = {
    "none": None,
    **{f"noise {rate}": {"name": "label-noise", "rate": rate} for rate in (0.3, 0.5, 0.7, 1.0)},
    "two classes swapped": {"name": "label-flip", "source": 1, "target": 7, "swap": True},
    "backdoor": {"name": "backdoor"},
}
LENGTHS = {(20, 8): list(FAULTS), (10, 30): ["none", "noise 0.7"]}  # (clients, rounds) -> faults


def table_run(clients: int, model: str, data: str, seed: int) -> Scenario:
    rng, attacks = np.random.default_rng(seed), []
    for number, (count, rate) in SCHEDULE.items():
        faulty = [f"client-{n}" for n in rng.choice(clients, count, replace=False)]
        attacks.append(
            {"name": "label-noise", "clients": faulty, "rate": rate, "from_round": number, "to_round": number}
        )
    return {
        "rounds": max(SCHEDULE),
        "model": model,
        "data": {"name": data, "samples_per_client": 200},
        "clients": {"count": clients, "epochs": 2, "optimizer": "adam", "learning_rate": 0.003},
        "attacks": attacks,
    }


def fashion_run(clients: int, rounds: int, split: str, fault: str) -> Scenario:
    attack = FAULTS[fault]
    return {
        "rounds": rounds,
        "model": "cnn",
        "data": {"name": "fashion-mnist", "partition": SPLITS[split], "samples_per_client": 400},
        "clients": {"count": clients, "epochs": 2},
        "attacks": [attack | {"clients": 0.2}] if attack else [],
    }


def name_of(*parts: object) -> str:
    return "-".join(map(str, parts)).replace(" ", "-")


def score(folder: Path, scenario: Scenario) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    result = fedwitness.run(scenario | {"workers": 1, "report": False, "server": {"evaluate_every": 1000}}, folder)
    if result.summary["warnings"]:
        raise fedwitness.RunFailed(f"{folder} does not count: {result.summary['warnings'][0]}")
    acts = [act for attack in json.loads((folder / "truth.json").read_text())["attacks"] for act in attack["acts"]]
    rounds = []
    for found in fedwitness.localize(folder):
        faulty = sorted({act["node_id"] for act in acts if act["round_id"] == found.round_id})
        theirs = fedwitness.localize(folder, found.round_id, method="feddebug", faults=len(faulty)) if faulty else []
        rounds.append(asdict(found) | {"faulty": faulty, "feddebug": [theirs[0].scores[client] for client in faulty]})
    scored = {"accuracy": result.accuracy, "metrics": result.summary["metrics"], "rounds": rounds}
    Path(f"{folder}.json").write_text(json.dumps(scored))
    shutil.rmtree(folder)
    print(folder.name, file=sys.stderr)


def found(rounds: Iterable[Scored]) -> list[bool]:
    return [client in one["accused"] for one in rounds for client in one["faulty"]]


def wronged(rounds: Iterable[Scored]) -> list[bool]:
    return [client in one["accused"] for one in rounds for client in one["scores"] if client not in one["faulty"]]


def by_feddebug(rounds: Iterable[Scored]) -> list[float]:
    """The accuracy of their code: the mean, over inputs, of the share of the faulty that were accused."""
    return [share for one in rounds for share in one["feddebug"]]


def percent(values: Iterable[float]) -> str:
    return f"{100 * statistics.fmean(shares):.1f}".removesuffix(".0") if (shares := list(values)) else "-"


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def print_tables(out: Path, seeds: list[int]) -> None:
    def runs(*parts: object) -> dict[int, Scored]:
        files = {seed: out / f"{name_of(*parts, seed)}.json" for seed in seeds}
        return {seed: json.loads(file.read_text()) for seed, file in files.items() if file.exists()}

    every: list[Scored] = []
    print(
        "| Clients | Model | Data | Seeds | Published | `feddebug` | Default | "
        "`feddebug` at 0.7 | Default at 0.7 | Honest accused |"
    )
    print("|---" * 10 + "|")
    for cell, published in PUBLISHED.items():
        scored = runs(*cell)
        every += (rounds := [one for run in scored.values() for one in run["rounds"]])
        ours = (
            " / ".join(percent(method(one for one in rounds if one["round_id"] == number)) for number in pair)
            for pair, method in product([(2, 3), (4, 5)], [by_feddebug, found])
        )
        print_row(
            cell[0],
            f"`{cell[1]}`",
            f"`{cell[2]}`",
            len(scored),
            " / ".join(map(str, published)),
            *ours,
            percent(wronged(rounds)),
        )

    print("\n| Clients, rounds | Split | Fault | Seeds | `feddebug` | Default | Honest accused | Accuracy | Cost |")
    print("|---" * 9 + "|")
    for (size, faults), split in product(LENGTHS.items(), SPLITS):
        clean = runs(*size, split, "none")
        for fault in faults:
            if not (scored := runs(*size, split, fault)):
                continue
            every += (rounds := [one for run in scored.values() for one in run["rounds"]])
            costs = [clean[seed]["accuracy"] - run["accuracy"] for seed, run in scored.items() if seed in clean]
            cost = f"{statistics.fmean(costs):.3f}" if costs and fault != "none" else "-"
            if successes := [success for run in scored.values() for success in run["metrics"].values()]:
                cost += f", and it succeeds on {statistics.fmean(successes):.2f}"
            shares = (percent(method(rounds)) for method in (by_feddebug, found, wronged))
            accuracy = statistics.fmean(run["accuracy"] for run in scored.values())
            print_row(f"{size[0]}, {size[1]}", split, fault, len(scored), *shares, f"{accuracy:.3f}", cost)
    alarms, honest = [bool(one["accused"]) for one in every if not one["faulty"]], wronged(every)
    print(
        f"\nHonest models accused: {sum(honest)} of {len(honest)}. "
        f"Clean rounds with an accusation: {sum(alarms)} of {len(alarms)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for name in "cifar10", "femnist", "fashion-mnist":
        parser.add_argument(f"--{name}", dest=name, metavar="PATH", help="without it, those runs are left out")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--jobs", type=int, default=cores())
    options = parser.parse_args()
    due = {}
    for seed in options.seeds:
        planned = {name_of(*cell, seed): table_run(*cell, seed) for cell in PUBLISHED}
        for (size, faults), split in product(LENGTHS.items(), SPLITS):
            planned |= {name_of(*size, split, fault, seed): fashion_run(*size, split, fault) for fault in faults}
        for name, scenario in planned.items():
            if (path := getattr(options, scenario["data"]["name"])) and not (options.out / f"{name}.json").exists():
                due[options.out / name] = scenario | {"seed": seed, "data": scenario["data"] | {"path": path}}
    with ProcessPoolExecutor(options.jobs) as pool:
        list(pool.map(score, due, due.values()))
    print_tables(options.out, options.seeds)


if __name__ == "__main__":
    main()
