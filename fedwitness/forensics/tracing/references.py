"""Chooses the ordinary inputs that the mistakes are compared with."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from fedwitness.fl_nodes.data.samples import Samples

MOST, FEWEST = 200, 20
_COPIES = 64
_SMALLEST_SIDE = 8


def balanced(pool: Samples) -> Samples:
    """Return at most `MOST` samples, with about as many of each class. They are drawn, since a pool may be sorted."""
    order = np.lexsort((np.random.default_rng(0).permutation(len(pool)), pool.y))
    ranks = np.arange(len(order)) - np.searchsorted(pool.y[order], pool.y[order])
    return pool[np.sort(order[np.argsort(ranks, kind="stable")[:MOST]])]


def are_images(x: NDArray[Any]) -> bool:
    return x.ndim == 4 and x.dtype.kind == "f" and min(x.shape[2:]) >= _SMALLEST_SIDE


def distorted_copies(images: Samples) -> Samples:
    """Return copies that are enlarged, turned, moved and mirrored at random. That spoils most triggers."""
    rng, chosen = np.random.default_rng(0), images[np.arange(_COPIES) % len(images)]
    zoom, angle = rng.uniform(0.6, 1, _COPIES), rng.uniform(-0.4, 0.4, _COPIES)
    cos, sin, mirror = zoom * np.cos(angle), zoom * np.sin(angle), rng.choice([-1, 1], _COPIES)
    right, down = rng.uniform(-0.2, 0.2, (2, _COPIES))
    maps = np.array([[cos * mirror, -sin, right], [sin * mirror, cos, down]], np.float32).transpose(2, 0, 1)
    x = torch.tensor(chosen.x, dtype=torch.float32)
    darkest = x.amin(dim=(2, 3), keepdim=True)
    grid = functional.affine_grid(torch.tensor(maps), list(x.shape), align_corners=False)
    return Samples((functional.grid_sample(x - darkest, grid, align_corners=False) + darkest).numpy(), chosen.y)
