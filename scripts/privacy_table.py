"""Measures every attack on privacy, by observer and protection: python scripts/privacy_table.py HEART FASHION OUT

HEART is a folder with UCI's four processed.*.data files, and FASHION one with Fashion-MNIST's IDX files. It prints the
tables of docs/privacy-attacks.md, and writes each run's figures to OUT/results.csv. One run serves all observers and
attacks. Runs that OUT holds already are not repeated.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fedwitness
from fedwitness.attacks.registry import ATTACKS
from fedwitness.runs.spreadsheets import write_csv

Keys = dict[str, Any]

NAMES = [name for name, attack in ATTACKS.items() if issubclass(attack, fedwitness.PrivacyAttack)]
OBSERVERS: list[Keys] = [
    {"observer": "server"},
    {"observer": "auditor", "with_local_models": True},
    {"observer": "eavesdropper"},
    {"observer": "member", "member": "client-0"},
    {"observer": "auditor"},
    {"observer": "global-models"},
]
# The same victims for every observer, so that the rows can be compared.
VICTIMS = ["client-1", "client-2", "client-3"]
# A default run has five rounds. The sixth, which one client misses, gives sum-difference two sums to subtract.
ROUNDS = 5
BASE: Keys = {
    "rounds": ROUNDS + 1,
    "clients": {"count": 4, "decline": [{"clients": "client-1", "rounds": ROUNDS + 1}]},
    "network": {"tls": False},
    "attacks": [
        {"name": name, "clients": VICTIMS, "to_round": ROUNDS + (name == "sum-difference")} | observer
        for name in NAMES
        for observer in OBSERVERS
    ],
    "workers": 1,
}
SETTINGS: dict[str, Keys] = {"default": {}, "small": {"data.samples_per_client": 4, "clients.steps": 1}}
# Clipping shortens each step, so DP-SGD needs a higher learning rate than the default of 0.05.
_DP: Keys = {"defenses": [{"name": "dp-sgd", "epsilon": 8}], "clients.learning_rate": 0.5}
_SECURE: Keys = {"secure_aggregation": True}
PROTECTIONS: dict[str, Keys] = {"none": {}, "secure": _SECURE, "DP-SGD": _DP, "both": _SECURE | _DP}
_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


def data_sets(heart: Path, fashion: Path) -> dict[str, Keys]:
    hospitals = "cleveland", "hungarian", "switzerland", "va"
    return {
        "hospitals": {
            "name": "csv",
            "path": [str(heart / f"processed.{name}.data") for name in hospitals],
            "columns": _COLUMNS.split(),
            "label": "num",
            "relabel": {"2": "1", "3": "1", "4": "1"},
            "categorical": ["cp", "restecg", "slope", "thal"],
            "partition": "natural",
        },
        "fashion-mnist": {
            "name": "fashion-mnist",
            "path": str(fashion),
            "partition": {"name": "dirichlet", "alpha": 0.5},
            "samples_per_client": 600,
        },
    }


def measure(data: dict[str, Keys], seeds: Iterable[int], out: Path) -> Iterator[Keys]:
    """Yield a row for each attack and observer in each run."""
    for seed, name, setting, protection in itertools.product(seeds, data, SETTINGS, PROTECTIONS):
        folder = out / f"{name}-{setting}-{protection}-{seed}"
        if folder.exists():
            result = fedwitness.resume(folder)
        else:
            overrides = SETTINGS[setting] | PROTECTIONS[protection]
            result = fedwitness.run(BASE | {"data": data[name], "seed": seed, "report": False}, folder, overrides)
        accuracy = result.metrics[ROUNDS - 1]["accuracy"]
        run = {"data": name, "setting": setting, "protection": protection, "seed": seed, "accuracy": accuracy}
        for one in result.summary["privacy_attacks"]:
            yield run | {"attack": one["name"]} | {key: one[key] for key in ("observer", "value", "control")}


def table(rows: list[Keys]) -> list[list[str]]:
    """Return one data set's means over the seeds. Observers with equal figures share a line."""
    columns = list(itertools.product(SETTINGS, PROTECTIONS))

    def means(figure: str, **chosen: str) -> tuple[str, ...]:
        own = [row for row in rows if chosen.items() <= row.items()]
        cells = ([row[figure] for row in own if (row["setting"], row["protection"]) == column] for column in columns)
        return tuple(f"{statistics.fmean(cell):.3f}" for cell in cells)

    lines = [["Attack", "Observer", *(f"{setting}, {protection}" for setting, protection in columns)]]
    lines += [["---"] * len(lines[0]), ["**Accuracy**", "", *means("accuracy")]]
    for name in NAMES:
        observers: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = {}
        for observer in dict.fromkeys(row["observer"] for row in rows):
            figures = means("value", attack=name, observer=observer), means("control", attack=name, observer=observer)
            observers.setdefault(figures, []).append(observer)
        controls = {control for _, control in observers}
        for n, ((values, control), names) in enumerate(observers.items()):
            cells = values if len(controls) == 1 else map("{} ({})".format, values, control)
            lines.append(["" if n else f"`{name}`", ", ".join(names), *cells])
        if len(controls) == 1:
            lines.append(["", "*control*", *controls.pop()])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "heart", "fashion", "out":
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds, from 0")
    arguments = parser.parse_args()
    data = data_sets(arguments.heart, arguments.fashion)
    rows = list(measure(data, range(arguments.seeds), arguments.out))
    write_csv(arguments.out / "results.csv", list(rows[0]), rows)
    for name in data:
        print(f"\n{name}\n")
        for line in table([row for row in rows if row["data"] == name]):
            print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
