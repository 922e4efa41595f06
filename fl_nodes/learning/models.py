"""The built-in models. They import torch when built, so that checking a scenario stays quick."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def mlp(input_shape: tuple[int, ...], classes: int) -> "torch.nn.Module":
    """One hidden layer of 128 units: 784-128-10 on MNIST."""
    from torch import nn

    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), 128), nn.ReLU(), nn.Linear(128, classes)
    )


def cnn(input_shape: tuple[int, ...], classes: int) -> "torch.nn.Module":
    """Two padded 3x3 convolutions (16 and 32 channels), each with ReLU and 2x2 pooling, then 64 units."""
    import torch
    from torch import nn

    channels, height, width = input_shape
    # Pooling before ReLU gives the same values for a quarter of the ReLU's work.
    model = nn.Sequential(
        nn.Conv2d(channels, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (height // 4) * (width // 4), 64),
        nn.ReLU(),
        nn.Linear(64, classes),
    )
    # Set here and not by the engine, since it would break a user's model that calls `view`.
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]
