"""The scenarios that the benchmarks run."""

from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).absolute().parent
LORA_EXAMPLE = HERE.parents[1] / "examples/lora"

Settings = dict[str, Any]

#: The data set that each workload reads.
DATA_SETS = dict.fromkeys(["mlp", "cnn", "crowd", "wide"], "fashion-mnist") | {"resnet": "cifar10", "lora": "dbpedia"}
#: The workloads whose training amplifies a difference in the last bits, by up to 100,000 times within a run.
CHAOTIC = {"cnn", "resnet"}


def scenario(name: str, path: str) -> Settings:
    """Return a workload's scenario, given the path of its data set."""
    if name == "lora":
        return _lora(path)
    model, rounds, count, per_round, samples, epochs = {
        "mlp": ("mlp", 20, 100, 10, 600, 1),
        "cnn": ("cnn", 5, 60, 10, 400, 2),
        "crowd": ("mlp", 3, 300, 300, 64, 1),
        "wide": (wide_model(12_600), 3, 10, 10, 64, 1),
        "resnet": ("resnet", 4, 50, 10, 200, 1),
    }[name]
    return {
        "rounds": rounds,
        "data": {"name": DATA_SETS[name], "path": path, "samples_per_client": samples},
        "model": model,
        "clients": {"count": count, "per_round": per_round, "epochs": epochs},
        "report": False,
    }


def mlp_with(path: str, *, rounds: int, count: int, per_round: int, samples: int) -> Settings:
    """Return `mlp` with other numbers."""
    settings = scenario("mlp", path) | {"rounds": rounds, "clients": {"count": count, "per_round": per_round}}
    return settings | {"data": settings["data"] | {"samples_per_client": samples}}


def wide_model(units: int) -> Settings:
    """Name a network with one hidden layer. On Fashion-MNIST, it has 795 parameters for each unit."""
    return {"name": f"{HERE / 'wide_model.py'}:build", "units": units}


def _lora(path: str) -> Settings:
    example = yaml.safe_load((LORA_EXAMPLE / "lora.yaml").read_text())
    example.pop("workers", None)  # Each contender gets all the cores.
    data = example["data"] | {"name": str(LORA_EXAMPLE / example["data"]["name"]), "path": path}
    return example | {"data": data, "model": str(LORA_EXAMPLE / example["model"]), "report": False}
