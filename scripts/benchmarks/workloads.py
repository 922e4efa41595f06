"""The work that all three contenders do. The bare loop and Flower share this tuned training code."""

import gzip
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

PER_ROUND, BATCH, LEARNING_RATE = 10, 32, 0.05

Arrays = list[Any]


@dataclass(frozen=True)
class Workload:
    clients: int
    samples: int
    epochs: int
    rounds: int
    scored_at_once: int


WORKLOADS = {"cnn": Workload(60, 400, 2, 5, 64), "mlp": Workload(100, 600, 1, 20, 512)}


def scenario(name: str, data: str) -> dict[str, Any]:
    work = WORKLOADS[name]
    return {
        "rounds": work.rounds,
        "data": {"name": "fashion-mnist", "path": data, "samples_per_client": work.samples},
        "model": name,
        "clients": {"count": work.clients, "per_round": PER_ROUND, "epochs": work.epochs},
        "report": False,
    }


def simulate_flower(server_app: Any, client_app: Any, clients: int) -> None:
    """Run Flower's simulation on two Ray actors."""
    from flwr.simulation import run_simulation

    ray = {"num_cpus": 2, "include_dashboard": False, "log_to_driver": False}
    backend = {"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray}
    run_simulation(server_app, client_app, clients, backend_config=backend)


@cache
def split(folder: str, name: str) -> tuple[Any, Any]:
    images, labels = (
        np.frombuffer(gzip.decompress(Path(folder, f"{name}-{part}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for part, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28), labels.astype(np.int64)


@cache
def model_of(name: str) -> Any:
    import torch
    from torch import nn

    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    class Halve(nn.Module):
        """As in fedwitness, which Flower's environment lacks."""

        def forward(self, inputs: Any) -> Any:
            if torch.is_grad_enabled():
                return torch.max_pool2d(inputs, 2)
            rows = torch.maximum(inputs[..., ::2, :], inputs[..., 1::2, :])
            return torch.maximum(rows[..., ::2], rows[..., 1::2])

    first = nn.Conv2d(1, 16, 3, padding=1), Halve(), nn.ReLU()
    second = nn.Conv2d(16, 32, 3, padding=1), Halve(), nn.ReLU()
    head = nn.Flatten(), nn.Linear(32 * 49, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*first, *second, *head).to(memory_format=torch.channels_last)


def first_weights(file: str) -> Arrays:
    with np.load(file) as stored:
        return list(stored.values())


def weights_of(name: str) -> Arrays:
    return [parameter.detach().numpy().copy() for parameter in model_of(name).parameters()]


def train(name: str, folder: str, weights: Arrays, client: int, round_id: int) -> Arrays:
    import torch

    work, model, rng = WORKLOADS[name], _loaded(name, weights), np.random.default_rng([client, round_id])
    rows = slice(client * work.samples, (client + 1) * work.samples)
    (inputs, labels), parameters = _tensors(folder, "train", rows), list(model.parameters())
    for _ in range(work.epochs):
        for batch in torch.split(torch.from_numpy(rng.permutation(work.samples)), BATCH):
            loss = torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch])
            gradients = torch.autograd.grad(loss, parameters)
            with torch.no_grad():
                torch._foreach_add_(parameters, gradients, alpha=-LEARNING_RATE)
    return weights_of(name)


def count_right(name: str, folder: str, weights: Arrays, first: int = 0, last: int = 10_000) -> int:
    import torch

    model, size = _loaded(name, weights), WORKLOADS[name].scored_at_once
    with torch.no_grad():
        batches = (
            _tensors(folder, "t10k", slice(start, min(start + size, last))) for start in range(first, last, size)
        )
        return sum(int((model(inputs).argmax(1) == labels).sum()) for inputs, labels in batches)


def _loaded(name: str, weights: Arrays) -> Any:
    model = model_of(name)
    for parameter, values in zip(model.parameters(), weights, strict=True):
        parameter.detach().numpy()[...] = values
    return model


def _tensors(folder: str, name: str, rows: slice) -> tuple[Any, Any]:
    import torch

    images, labels = split(folder, name)
    return torch.from_numpy((images[rows].astype(np.float32) - 72.94) / 90.02), torch.from_numpy(labels[rows])
