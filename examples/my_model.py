import math

from torch import nn


def build(input_shape, classes, width: int = 32):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), width), nn.Tanh(), nn.Linear(width, classes))
