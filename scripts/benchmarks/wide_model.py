"""The model of the workload `wide`, and of the measurement of memory."""

import math

from torch import nn


def build(input_shape: tuple[int, ...], classes: int, units: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), units), nn.ReLU(), nn.Linear(units, classes))
