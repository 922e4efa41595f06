"""Compares each algorithm with another implementation: python scripts/compare_algorithms.py PYTHON FEDNOVA FLAMBY

PYTHON is an interpreter that has flwr, pfl and torch. FEDNOVA and FLAMBY are checkouts of the repositories JYWa/FedNova
and owkin/FLamby.

Each case is a real run. peer_algorithms.py then trains from the same first model, with the same cohorts and batches,
and is never shown a later model of ours. The script prints the largest difference in any weight after any round, and
exits with 1 if one is above 1e-5, but for the known difference from pfl.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import fedwitness
from fedwitness.chaincode.records import GlobalModel
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.randomness import generator
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline

SIZES = [13, 24, 40, 57, 75, 101]
ROUNDS, BATCH_SIZE, RATE, BAR = 10, 8, 0.05, 1e-5

# For each case: our scenario's keys, and what peer_algorithms.py runs.
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "fedavg": ({}, {"peer": "flower", "strategy": "FedAvg"}),
    "momentum": (
        {"server.optimizer": "momentum", "server.learning_rate": 0.7},
        {"peer": "flower", "strategy": "FedAvgM", "server_momentum": 0.9, "server_learning_rate": 0.7},
    ),
    "adam, bias_correction: flower": (
        {"server.optimizer": {"name": "adam", "bias_correction": "flower"}},
        {"peer": "flower", "strategy": "FedAdam", "eta": 0.01},
    ),
    "yogi": ({"server.optimizer": "yogi"}, {"peer": "flower", "strategy": "FedYogi", "eta": 0.01}),
    "adagrad": ({"server.optimizer": "adagrad"}, {"peer": "flower", "strategy": "FedAdagrad", "eta": 0.01}),
    "fedprox, mu: 0.5": (
        {"algorithm": {"name": "fedprox", "mu": 0.5}},
        {"peer": "flower", "strategy": "FedProx", "proximal_mu": 0.5},
    ),
    "fednova": ({"algorithm": "fednova"}, {"peer": "fednova", "momentum": 0.0}),
    "fednova, clients.momentum: 0.5": (
        {"algorithm": "fednova", "clients.momentum": 0.5},
        {"peer": "fednova", "momentum": 0.5},
    ),
    "scaffold, server.weighting: samples": (
        {"algorithm": "scaffold", "server.weighting": "samples", "clients.per_round": len(SIZES), "clients.steps": 9},
        {"peer": "flamby"},
    ),
    "scaffold": ({"algorithm": "scaffold"}, {"peer": "pfl", "mend_sign": True}),
    "scaffold, against pfl as released": ({"algorithm": "scaffold"}, {"peer": "pfl", "mend_sign": False}),
}
KNOWN_TO_DIFFER = "scaffold, against pfl as released"


def skewed_data() -> fedwitness.DataSet:
    """Four classes, sorted, so that consecutive shares hold different ones."""
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(4, size=sum(SIZES)))
    samples = fedwitness.Samples((rng.normal(size=(len(y), 6)) + 2 * np.eye(6)[y]).astype(np.float32), y)
    return fedwitness.DataSet(samples, samples)


class Consecutive:
    def __call__(self, *_: object) -> list[Any]:
        return np.split(np.arange(sum(SIZES)), np.cumsum(SIZES)[:-1])


def network() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))


def run_ours(keys: dict[str, Any], folder: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the models from round 0 on, and each round's clients with the batches that each trained on."""
    scenario = {
        "rounds": ROUNDS,
        "data": {"name": skewed_data, "partition": Consecutive},
        "model": network,
        "clients": {"count": len(SIZES), "per_round": 3, "batch_size": BATCH_SIZE, "learning_rate": RATE},
        "workers": 1,
        "report": False,
    }
    run = fedwitness.run(scenario, folder, keys)
    rounds = Timeline.read(RunFolder.existing(run)).rounds
    cohorts = [{client: batches_of(client, one.global_record.record) for client in one.included} for one in rounds]
    return [fedwitness.load_model(run, n) for n in range(ROUNDS + 1)], cohorts


def batches_of(client: str, record: GlobalModel) -> list[Any]:
    share = Consecutive()()[int(client.removeprefix("client-"))]
    rng = generator(0, record.round_id, client, "training")
    rng.integers(2**32)  # The engine seeds the libraries first.
    return [share[places] for places in Hyperparameters.read(record.hyperparameters).batches(len(share), rng)]


def largest_difference(models: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
    pairs = zip(models, others, strict=True)
    return float(np.max([np.abs(one[name] - np.array(other[name])).max() for one, other in pairs for name in one]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for argument in "python", "fednova", "flamby":
        parser.add_argument(argument)
    arguments, samples, ours, jobs = parser.parse_args(), skewed_data().train, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, (keys, peer)) in enumerate(CASES.items()):
            (first, *ours[name]), cohorts = run_ours(keys, Path(folder, str(number)))
            jobs[name] = {"first": first, "cohorts": cohorts, "options": peer}
        request = {"x": samples.x, "y": samples.y, "rate": RATE, "jobs": jobs}
        request["sizes"] = {f"client-{number}": size for number, size in enumerate(SIZES)}
        (file := Path(folder, "peers.json")).write_text(json.dumps(request, default=np.ndarray.tolist))
        command = [
            arguments.python,
            Path(__file__).with_name("peer_algorithms.py"),
            file,
            arguments.fednova,
            arguments.flamby,
        ]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"FLWR_TELEMETRY_ENABLED": "0"})
        theirs = json.loads(file.read_text())
    differences = {name: largest_difference(ours[name], theirs[name]["models"]) for name in CASES}
    print("| Ours | Theirs | Largest difference | From our FedAvg |\n|---|---|---|---|")
    for name, difference in differences.items():
        from_fedavg = largest_difference(ours[name], ours["fedavg"])
        print(f"| `{name}` | {theirs[name]['peer']} | {difference:.1e} | {from_fedavg:.2f} |")
    return 0 if all(differences[name] <= BAR for name in CASES if name != KNOWN_TO_DIFFER) else 1


if __name__ == "__main__":
    sys.exit(main())
