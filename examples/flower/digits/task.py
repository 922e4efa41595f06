"""The model and the data."""

import gzip
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn


def network(arrays: ArrayRecord | None = None) -> nn.Module:
    model = nn.Sequential(nn.Conv2d(1, 8, 5, stride=3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(512, 10))
    if arrays:
        model.load_state_dict(arrays.to_torch_state_dict())
    return model


@cache
def load_digits(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Read the sample of MNIST that ships with fedwitness: 8,000 training and 2,000 test images."""

    def read(name: str, header: int) -> torch.Tensor:
        file = files("fedwitness") / f"fl_nodes/data/mnist_sample/{'train' if split == 'train' else 't10k'}-{name}.gz"
        return torch.tensor(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header))

    return read("images-idx3-ubyte", 16).reshape(-1, 1, 28, 28) / 255, read("labels-idx1-ubyte", 8).long()


@torch.no_grad()
def score(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    outputs = model.eval()(images)
    right = (outputs.argmax(1) == labels).sum().item()
    return {"accuracy": right / len(labels), "loss": nn.functional.cross_entropy(outputs, labels).item()}
