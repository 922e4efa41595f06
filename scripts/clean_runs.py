"""Counts false alarms in runs with no attack: python scripts/clean_runs.py OUT --heart FOLDER --fashion-mnist FOLDER

Each seed draws a data set, a split, an optimiser and a length. The run is made once for its audit, and once more
under `quarantine`. The script goes on where it stopped. It exits with 1 if more than one run in 100 has a suspicion,
if `quarantine` excludes more than 1% of the updates, or if `localize` and the audit disagree.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fedwitness
from fedwitness.experiment.data import load_data
from fedwitness.fl_nodes.events import ignore
from fedwitness.scenarios.resolving import resolve
from fedwitness.scenarios.schema import cores

Scenario = dict[str, Any]

KINDS = ["table", "two images", "table", "hospitals", "images"]
OPTIMISERS = [
    {},
    {"learning_rate": 0.1},
    {"learning_rate": 0.01, "momentum": 0.9},
    {"optimizer": "adam", "learning_rate": 0.001},
    {"optimizer": "adam", "learning_rate": 0.003},
    {"optimizer": "adam", "learning_rate": 0.01},
]
SPLITS = ["iid", "shards", *({"name": "dirichlet", "alpha": alpha} for alpha in (0.1, 0.5, 2.0))]
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"


def pick(options: list[Any], rng: np.random.Generator) -> Any:
    return options[rng.integers(len(options))]


def table(file: Path, sites: int, rng: np.random.Generator) -> Scenario:
    """Made-up sites that differ in size, in prevalence and in a shift of their features. Some are easy to learn."""
    classes, features = pick([2, 2, 2, 3, 5, 10], rng), pick([6, 12, 30], rng)
    centres = pick([0.3, 0.6, 1.0, 1.7], rng) * rng.normal(size=(classes, features))
    likeness, shift, spread = pick([0.5, 2, 100], rng), pick([0, 0.3, 0.6], rng), pick([0, 0.5, 1], rng)
    rows = []
    for site in range(sites):
        count = int(np.clip(400 * rng.lognormal(0, spread), 40, 2000))
        y = rng.choice(classes, count, p=rng.dirichlet([likeness] * classes))
        x = centres[y] + rng.normal(size=(count, features)) + shift * rng.normal(size=features)
        rows.append(np.c_[x, np.full(count, site), y])
    header = ",".join([*(f"f{n}" for n in range(features)), "site", "label"])
    np.savetxt(file, np.concatenate(rows), "%.5g", ",", header=header, comments="")
    return {"name": "csv", "path": str(file), "group": "site", "partition": "natural"}


def images(file: Path, source: Scenario, classes: int, rng: np.random.Generator) -> Scenario:
    x, y = load_data(resolve({"data": source}).data, ignore).train
    kept = rng.permutation(10)[:classes]
    rows = rng.permutation(np.flatnonzero(np.isin(y, kept)))[:3000]
    np.savez(file, x=x[rows], y=np.searchsorted(np.sort(kept), y[rows]))
    return {"name": "npz", "path": str(file), "partition": pick(SPLITS, rng)}


def scenario(seed: int, folder: Path, heart: Path, fashion: str) -> Scenario:
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    count = 4 if kind == "hospitals" else pick([3, 4, 5, 6, 8, 10], rng)
    if kind == "table":
        data = table(folder / "data.csv", count, rng)
    elif kind == "hospitals":
        files = sorted(map(str, heart.glob("processed.*.data")))
        data = {"name": "csv", "path": files, "columns": HEART_COLUMNS.split(), "label": "num", "partition": "natural"}
        data |= pick([{}, *[{"relabel": dict.fromkeys("234", "1")}] * 3], rng)
    else:
        source = pick([{"name": "mnist-sample"}, {"name": "fashion-mnist", "path": fashion}], rng)
        data = images(folder / "data.npz", source, 2 if kind == "two images" else 10, rng)
    clients = {"count": count, "epochs": pick([1, 1, 2, 3], rng), "batch_size": pick([16, 32, 32, 64], rng)}
    return {
        "seed": seed,
        "rounds": pick([10, 20, 40], rng),
        "data": data,
        "clients": clients | pick(OPTIMISERS, rng),
        "workers": 1,
        "report": False,
    }


def measure(out: Path, heart: Path, fashion: str, seed: int) -> dict[str, Any]:
    folder, file = out / str(seed), out / f"{seed}.json"
    if not file.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        clean = scenario(seed, folder, heart, fashion)
        plain = fedwitness.run(clean, folder / "plain")
        guarded = fedwitness.run(clean | {"defenses": ["quarantine"]}, folder / "quarantine")
        report = fedwitness.audit(plain)
        figures = {
            "scenario": clean,
            "findings": [f"{finding.code}: {finding.message}" for finding in (*report.findings, *report.unchecked)],
            "suspected": sorted({f.node_id for f in report.findings if f.code.endswith("-update")}),
            "accused": sorted({client for found in fedwitness.localize(plain) for client in found.accused}),
            "updates": sum(row["included"] + row["excluded"] for row in guarded.metrics),
            "excluded": sum(row["excluded"] for row in guarded.metrics),
        }
        file.write_text(json.dumps(figures))
        shutil.rmtree(folder)
    return dict(json.loads(file.read_text()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--heart", type=Path, required=True, help="the folder of UCI's four processed.*.data files")
    parser.add_argument("--fashion-mnist", required=True)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100], metavar=("FIRST", "END"))
    options = parser.parse_args()
    one = partial(measure, options.out.absolute(), options.heart, options.fashion_mnist)
    with ProcessPoolExecutor(cores()) as pool:
        runs = list(pool.map(one, range(*options.seeds)))
    for run in runs:
        for finding in run["findings"]:
            print(f"Seed {run['scenario']['seed']}: {finding}")
    noisy, at_odds = sum(bool(run["findings"]) for run in runs), sum(run["accused"] != run["suspected"] for run in runs)
    excluded, updates = (sum(run[name] for run in runs) for name in ("excluded", "updates"))
    print(f"Runs with a finding: {noisy} of {len(runs)}. Runs where localize and the audit disagree: {at_odds}.")
    print(f"quarantine excluded {excluded} of {updates} updates, in {sum(bool(run['excluded']) for run in runs)} runs.")
    return int(noisy > len(runs) / 100 or excluded > updates / 100 or at_odds > 0)


if __name__ == "__main__":
    sys.exit(main())
