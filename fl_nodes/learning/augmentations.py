"""Random changes to a batch of training inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# (a batch as the model takes it, a generator) -> the batch to train on
Augmentation = Callable[[NDArray[Any], np.random.Generator], NDArray[Any]]

AUGMENTATIONS: dict[str, Callable[..., Augmentation]] = {}
