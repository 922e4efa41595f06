"""What commitments and replays cost: python -m scripts.benchmark_replay FASHION_MNIST [--cifar10 FILE]

Run it on an idle machine. Each figure is the median of three runs.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import fedwitness
from fedwitness.experiment import platform
from fedwitness.experiment.client_data import data_loader
from fedwitness.experiment.experiment import Experiment
from fedwitness.experiment.nodes import committer_of, task_model
from fedwitness.fl_nodes.events import ignore
from fedwitness.ledger_gateway.identity import Signer
from fedwitness.runs.entries import read_task
from fedwitness.scenarios.loading import load_plan
from scripts.benchmarks import workloads

REPEATS = 3
MOST_REPLAYED = 10


def seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def committing(folder: Path) -> float:
    """Do again what one of the run's workers did to commit its clients, and return the seconds."""
    scenario, task = load_plan(folder / "scenario.yaml").runs[0][1], read_task(folder)
    assert task
    experiment, nodes = Experiment(scenario, ignore), folder / "nodes"
    (model := task_model(experiment, task, nodes)).engine()
    signers = [Signer(next(folder.glob(f"private/keys/**/{c}.pem"))) for c in scenario.client_ids[:: scenario.workers]]
    for signer in signers:
        signer.sign(b"")  # A join loads the key anyway.
    view: Any = SimpleNamespace(task=task, task_tx_id="0" * 64)
    platform._source_digest.cache_clear()

    def commit() -> None:
        committer = committer_of(experiment, view, model, folder / "again")
        assert committer
        for signer in signers:
            committer.commit(signer, data_loader(experiment, task, nodes, signer.node_id))

    return seconds(commit)


def measure(scenario: dict[str, Any], folder: Path) -> tuple[float, ...]:
    """Return the run's seconds and its commitments', a round's training and its replay, and a replay's set-up."""
    result = fedwitness.run(scenario, folder)
    trainings = [record["node_id"] for record in fedwitness.ledger(folder) if record["role"] == "local"]
    clients = list(dict.fromkeys(trainings))[:MOST_REPLAYED]
    files = [fedwitness.disclose(folder, client, folder / client) for client in clients]
    audit = partial(fedwitness.audit, folder, model=None if isinstance(m := scenario["model"], str) else m["name"])

    def replay(chosen: list[Any]) -> None:
        if len(audit(disclosures=chosen).cleared) != len(chosen):
            raise SystemExit(f"an honest client of {folder} was not cleared")

    replay(files[:1])  # For the imports.
    plain = seconds(partial(fedwitness.audit, folder))
    one, several = (seconds(partial(replay, chosen)) - plain for chosen in (files[:1], files))
    training = sum(row["seconds_training"] for row in result.metrics) / len(trainings)
    ratios = (
        took / (training * sum(map(trainings.count, chosen)))
        for took, chosen in ((one, clients[:1]), (several, clients))
    )
    return result.summary["seconds"], committing(folder), training * trainings.count(clients[0]), *ratios


def main(paths: dict[str, str | None], scratch: Path) -> None:
    print("| Workload | Run | Committing | Share | One client's training | Its replay | Ten clients' replay |")
    print("|---|---|---|---|---|---|---|")
    scenarios = {name: workloads.scenario(name, path) for name, path in paths.items() if path}
    scenarios["silos"] = workloads.mlp_with(str(paths["mlp"]), rounds=10, count=4, per_round=4, samples=15_000)
    for name, scenario in scenarios.items():
        runs = [measure(scenario, scratch / f"{name}-{repeat}") for repeat in range(REPEATS)]
        run, commit, training, one, several = map(statistics.median, zip(*runs, strict=True))
        cells = (
            f"{run:.1f} s",
            f"{commit:.3f} s",
            f"{commit / run:.1%}",
            f"{training:.3f} s",
            f"{one:.2f}",
            f"{several:.2f}",
        )
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist")
    parser.add_argument("--cifar10", help="an .npz of CIFAR-10, for resnet")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(dict.fromkeys(("mlp", "crowd", "cnn"), options.fashion_mnist) | {"resnet": options.cifar10}, Path(folder))
