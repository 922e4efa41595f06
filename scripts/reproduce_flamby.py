"""Reproduces FLamby's Fed-Heart-Disease: python scripts/reproduce_flamby.py FOLDER

FOLDER holds the four processed.*.data files of UCI's Heart Disease set. The script needs scikit-learn, for FLamby's
split. It prints a table of means over five seeds, and exits with 1 if one lies more than 0.03 from FLamby's.

Source: Ogier du Terrail et al., "FLamby: Datasets and Benchmarks for Cross-Silo Federated Learning in Realistic
Healthcare Settings", 2022, and its repository, owkin/FLamby.
"""

import argparse
import hashlib
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fedwitness

# Each centre's file, with the MD5 that FLamby checks.
CENTRES = {
    "processed.cleveland.data": "2d91a8ff69cfd9616aa47b59d6f843db",
    "processed.hungarian.data": "22e96bee155b5973568101c93b3705f6",
    "processed.switzerland.data": "9a87f7577310b3917730d06ba9349e20",
    "processed.va.data": "4249d03ca7711e84f4444768c9426170",
}
SEEDS = range(42, 47)
BAR = 0.03


@dataclass(frozen=True)
class Method:
    """`published` are FLamby's mean accuracies: on the four centres' tests, and on the pooled test."""

    published: tuple[float, float]
    client_rate: float = 0.001
    algorithm: Any = "fedavg"
    server: dict[str, Any] = field(default_factory=dict)


def adaptive(name: str, rate: float, **more: float) -> dict[str, Any]:
    return {"optimizer": {"name": name, "beta1": 0.9, "tau": 1e-8, **more}, "learning_rate": rate}


METHODS = {
    "Pooled": Method((0.735, 0.795)),
    "FedAvg": Method((0.685, 0.748)),
    "FedProx": Method((0.685, 0.748), algorithm={"name": "fedprox", "mu": 0.01}),
    "SCAFFOLD": Method((0.684, 0.748), algorithm="scaffold"),
    "FedAdam": Method((0.726, 0.779), 0.01, server=adaptive("adam", 0.01, beta2=0.999)),
    "FedYogi": Method((0.731, 0.779), 0.003162, server=adaptive("yogi", 0.01, beta2=0.999)),
    "FedAdagrad": Method((0.731, 0.779), 0.003162, server=adaptive("adagrad", 0.316228)),
}


@dataclass(frozen=True)
class Table:
    """All 740 patients, with their features standardised in both of FLamby's ways."""

    by_centre: NDArray[np.float32]
    pooled: NDArray[np.float32]
    y: NDArray[np.int64]
    centre: NDArray[np.int64]
    is_test: NDArray[np.bool_]


def read_table(folder: Path) -> Table:
    parts = [read_centre(folder / name, md5) for name, md5 in CENTRES.items()]
    rows, centre = np.concatenate(parts), np.repeat(range(len(parts)), [len(part) for part in parts])
    y = (rows[:, -1] > 0).astype(np.int64)
    levels = [rows[:, [column]] == np.unique(rows[:, column])[1:] for column in (2, 6)]
    x = np.hstack([np.delete(rows[:, :-1], [2, 6], axis=1), *levels])
    is_test = np.concatenate([choose_test_rows(y[centre == n]) for n in range(len(parts))])
    by_centre = np.concatenate([standardised(x[centre == n], is_test[centre == n]) for n in range(len(parts))])
    return Table(by_centre, standardised(x, is_test), y, centre, is_test)


def read_centre(file: Path, md5: str) -> NDArray[np.float64]:
    if not file.is_file() or hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest() != md5:
        sys.exit(f"{file} is missing, or is not the file that FLamby uses, whose MD5 is {md5}")
    rows = np.delete(np.genfromtxt(file, delimiter=",", missing_values="?"), [10, 11, 12], axis=1)
    return rows[~np.isnan(rows).any(axis=1)]


def choose_test_rows(y: NDArray[np.int64]) -> NDArray[np.bool_]:
    try:
        from sklearn.model_selection import train_test_split
    except ImportError:
        sys.exit("FLamby's split needs scikit-learn: pip install scikit-learn")
    rows, strata = np.arange(len(y)), y if np.bincount(y, minlength=2).min() > 2 else None
    _, test = train_test_split(rows, train_size=0.66, test_size=1.0 - 0.66, random_state=43, stratify=strata)
    return np.isin(rows, test)


def standardised(x: NDArray[np.float64], is_test: NDArray[np.bool_]) -> NDArray[np.float32]:
    return ((x - x[~is_test].mean(axis=0)) / (x[~is_test].std(axis=0, ddof=1) + 1e-9)).astype(np.float32)


def logistic_regression(seed: int = 0) -> Any:
    """The first weights are those that FLamby draws under this seed."""
    import torch

    torch.manual_seed(seed)
    return torch.nn.Linear(13, 1)


def scenario_of(name: str, seed: int, table: Table) -> dict[str, Any]:
    method, is_pooled = METHODS[name], name == "Pooled"
    x, y, centre, is_test = table.pooled if is_pooled else table.by_centre, table.y, table.centre, table.is_test

    def heart() -> fedwitness.DataSet:
        return fedwitness.DataSet(*(fedwitness.Samples(x[rows], y[rows], centre[rows]) for rows in (~is_test, is_test)))

    # One round for the pooled run, since a client's Adam starts afresh in each round and FLamby's lasts.
    clients = {"count": 1, "optimizer": "adam", "epochs": 50} if is_pooled else {"count": len(CENTRES), "steps": 100}
    return {
        "seed": seed,
        "rounds": 1 if is_pooled else 15,
        "data": {"name": heart, "partition": "iid" if is_pooled else "natural"},
        "model": {"name": logistic_regression, "seed": seed},
        "algorithm": method.algorithm,
        "clients": clients | {"batch_size": 4, "learning_rate": method.client_rate},
        "server": method.server | {"weighting": "samples"},
        "workers": 1,
        "report": False,
    }


def accuracies(name: str, seed: int, table: Table) -> tuple[float, float]:
    """Run a method. Returns its mean accuracy on the centres' tests, and its accuracy on the pooled test."""
    with tempfile.TemporaryDirectory() as folder:
        model = fedwitness.load_model(fedwitness.run(scenario_of(name, seed, table), Path(folder, "run")))

    def accuracy(x: NDArray[np.float32], rows: NDArray[np.bool_]) -> float:
        return float(np.mean((x[rows] @ model["weight"][0] + model["bias"] > 0) == table.y[rows]))

    by_centre = [accuracy(table.by_centre, table.is_test & (table.centre == n)) for n in range(len(CENTRES))]
    return float(np.mean(by_centre)), accuracy(table.pooled, table.is_test)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    table, lines, misses = read_table(parser.parse_args().folder), [], 0
    for name, method in METHODS.items():
        results, cells = [], [name]
        for seed in SEEDS:
            results.append(result := accuracies(name, seed, table))
            print(f"{name}, seed {seed}: {result[0]:.4f}, {result[1]:.4f}", file=sys.stderr)
        for ours, theirs in zip(np.transpose(results), method.published, strict=True):
            misses += (is_miss := abs(ours.mean() - theirs) > BAR)
            cells += [f"{ours.mean():.3f} ± {ours.std(ddof=1):.3f}{' (miss)' if is_miss else ''}", f"{theirs:.3f}"]
        lines.append(f"| {' | '.join(cells)} |")
    print("| Method | Mean of the centres | FLamby | Pooled test | FLamby |", "|---|---|---|---|---|", *lines, sep="\n")
    print(f"\n{misses} of {2 * len(METHODS)} means lie more than {BAR} from FLamby's.")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
