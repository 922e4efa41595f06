"""The models of the honest runs that are not built in, and a metric that crashes the server once."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fedwitness.fl_nodes.objectives.metrics import MetricContext


def with_dropout(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    front = nn.Conv2d(input_shape[0], 6, 3, stride=2), nn.BatchNorm2d(6), nn.GELU(), nn.Dropout2d(0.1)
    return nn.Sequential(*front, nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Dropout(0.3), nn.Linear(96, classes))


def with_frozen_backbone(classes: int) -> nn.Module:
    backbone = nn.Sequential(nn.Linear(784, 64), nn.LayerNorm(64), nn.Tanh()).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), backbone, nn.Linear(64, classes))


@dataclass(frozen=True)
class CrashOnce:
    """Kills the server as it scores round 1, while round 2 trains. `marker` is a file that says that it has."""

    marker: str

    def __call__(self, context: MetricContext) -> dict[str, float]:
        if not Path(self.marker).exists():
            Path(self.marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {}
