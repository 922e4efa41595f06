"""The authors' network for MNIST, computed in about half of PyTorch's time. It needs Numba.

Most of a digit's image is blank, and most of the gradient behind a pooling layer is zero. Neither part is computed.
"""

from typing import Any

import numba
import numpy as np
import scipy.linalg  # noqa: F401  Numba multiplies with its BLAS, whose threads can be limited only once it is loaded.
import torch
from torch import nn
from torch.nn import functional

BATCH = 32
# The first layer's side and channels, the second's channels, and its side after pooling.
_SIDE, _IN, _OUT, _POOLED = 26, 32, 64, 12


class Network(nn.Module):
    """The authors' network. They put the generator back after each client, so all batches share two dropout masks."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, _IN, 3), nn.Conv2d(_IN, _OUT, 3)
        self.hidden, self.last = nn.Linear(_OUT * _POOLED**2, 128), nn.Linear(128, 10)
        self._channels = torch.empty(BATCH, _OUT, 1, 1).bernoulli_(0.75) / 0.75
        self._units = torch.empty(BATCH, 128).bernoulli_(0.5) / 0.5

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.pooled(images)
        units = self.hidden((maps * self._channels if self.training else maps).flatten(1)).relu()
        return self.last(units * self._units if self.training else units)

    def pooled(self, images: torch.Tensor) -> torch.Tensor:
        """Return `max_pool2d(second(relu(first(images))), 2)`, as a blank image's result plus what the ink adds."""
        blank, first = images.min(), self.first.weight.view(_IN, 9)
        patches = functional.unfold(images, 3).mT.reshape(-1, 9)
        has_ink = patches.amax(1) > blank
        of_blank = (blank * first.sum(1) + self.first.bias).relu()
        of_ink = functional.linear(patches[has_ink], first, self.first.bias).relu() - of_blank
        added = _ConvolveAndPool.apply(of_ink, self.second.weight, has_ink.view(-1, _SIDE, _SIDE).numpy()).permute(
            0, 3, 1, 2
        )
        return added + (self.second.weight.sum((2, 3)) @ of_blank + self.second.bias)[:, None, None]


class _ConvolveAndPool(torch.autograd.Function):
    """A convolution and max-pooling of maps that are `rows` where `has_ink`, and zero elsewhere."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor, kernels: torch.Tensor, has_ink: np.ndarray) -> torch.Tensor:
        values = rows.detach().numpy()
        pooled, winners = _forward(values, has_ink, kernels.flip(3).permute(1, 2, 3, 0).reshape(_IN, -1).numpy())
        context.known = values, has_ink, kernels.permute(0, 2, 3, 1).flatten().numpy(), winners
        return torch.from_numpy(pooled)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, None]:
        of_rows, of_kernels = map(torch.from_numpy, _backward(*context.known, gradient.contiguous().numpy()))
        return of_rows, of_kernels.view(_OUT, 3, 3, _IN).permute(0, 3, 1, 2), None


@numba.njit(inline="always")
def _add(total, start, factor, values, first, count):
    for n in range(np.uint64(count)):  # Unsigned, or the test for a negative index stops the vectorising.
        total[np.uint64(start) + n] += factor * values[np.uint64(first) + n]


@numba.njit(fastmath=True)
def _forward(rows, has_ink, kernels):
    pooled = np.empty((len(has_ink), _POOLED, _POOLED, _OUT), np.float32)
    winners, done = np.empty(pooled.shape, np.int32), 0
    for image in range(len(has_ink)):
        maps = np.zeros((_SIDE + 2, _SIDE + 2, _OUT), np.float32)  # With a margin of 2.
        flat, inked = maps.ravel(), np.flatnonzero(has_ink[image])
        products = (rows[done : done + len(inked)] @ kernels).ravel()
        done += len(inked)
        for n, place in enumerate(inked):
            y, x = divmod(place, _SIDE)
            for down in range(3):
                start = ((y + 2 - down) * (_SIDE + 2) + x) * _OUT
                _add(flat, start, np.float32(1), products, (3 * n + down) * 3 * _OUT, 3 * _OUT)
        for y, x in np.ndindex(_POOLED, _POOLED):
            top, bottom, left = maps[2 * y + 2], maps[2 * y + 3], 2 * x + 2
            for channel in range(_OUT):
                a, b, c, d = (
                    top[left, channel],
                    top[left + 1, channel],
                    bottom[left, channel],
                    bottom[left + 1, channel],
                )
                pooled[image, y, x, channel] = best = max(max(a, b), max(c, d))
                winners[image, y, x, channel] = (a != best) * (1 + (b != best) * (1 + (c != best)))
    return pooled, winners


@numba.njit(fastmath=True)
def _backward(rows, has_ink, kernels, winners, gradient):
    of_rows, of_kernels = np.empty_like(rows), np.zeros(kernels.size, np.float32)
    done = 0
    for image in range(len(has_ink)):
        inked, maps = np.flatnonzero(has_ink[image]), np.zeros((_SIDE**2, _IN), np.float32)
        maps[inked] = rows[done : done + len(inked)]
        flat, of_maps = maps.ravel(), np.zeros(maps.size, np.float32)
        for window in range(_POOLED**2):
            y, x = divmod(window, _POOLED)
            if not has_ink[image, 2 * y : 2 * y + 4, 2 * x : 2 * x + 4].any():
                continue
            for channel in range(_OUT):
                factor, place = gradient[image, y, x, channel], winners[image, y, x, channel]
                if factor != 0:
                    for down in range(3):
                        start = ((2 * y + (place >> 1) + down) * _SIDE + 2 * x + (place & 1)) * _IN
                        first = (3 * channel + down) * 3 * _IN
                        _add(of_kernels, first, factor, flat, start, 3 * _IN)
                        _add(of_maps, start, factor, kernels, first, 3 * _IN)
        of_rows[done : done + len(inked)] = of_maps.reshape(-1, _IN)[inked]
        done += len(inked)
    return of_rows, of_kernels
