"""The authors' network for MNIST, computed in about two thirds of the time of PyTorch's own convolutions."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

BATCH = 32
# Winograd's F(4 x 4, 3 x 3), which needs a quarter of the products. The matrices are Lavin and Gray's (2016).
_TO_INPUTS = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_TO_KERNELS = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_TO_OUTPUTS = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_INPUTS, _KERNELS, _OUTPUTS = (torch.kron(matrix, matrix) for matrix in (_TO_INPUTS, _TO_KERNELS, _TO_OUTPUTS))
# The rows in the order (place in a pooling window, window).
_OUTPUTS = _OUTPUTS.view(2, 2, 2, 2, 36).permute(1, 3, 0, 2, 4).reshape(16, 36)
# The pixels of each tile of an image, and those of a tile that meet each of the first kernel's nine weights.
_TILES = torch.arange(28 * 28).view(28, 28).unfold(0, 8, 4).unfold(1, 8, 4).flatten()
_PATCHES = torch.arange(8 * 8).view(8, 8).unfold(0, 6, 1).unfold(1, 6, 1).flatten()


class _Product(torch.autograd.Function):
    """A product of matrices by NumPy, whose BLAS is faster than PyTorch's at these shapes."""

    @staticmethod
    def forward(context: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        context.factors = left.detach().numpy(), right.detach().numpy()
        return torch.from_numpy(np.matmul(*context.factors))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        left, right = context.factors
        pairs = zip([(gradient.numpy(), right.mT), (left.mT, gradient.numpy())], context.needs_input_grad, strict=True)
        return tuple(torch.from_numpy(np.matmul(*pair)) if is_needed else None for pair, is_needed in pairs)


_product = _Product.apply


class Network(nn.Module):
    """The authors' network. They put the generator back after each client, so all batches share two dropout masks."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.hidden, self.last = nn.Linear(9216, 128), nn.Linear(128, 10)
        self._channels = torch.empty(BATCH, 64, 1, 1).bernoulli_(0.75) / 0.75
        self._units = torch.empty(BATCH, 128).bernoulli_(0.5) / 0.5

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        maps = self.pooled(images)
        features = (maps * self._channels if self.training else maps).flatten(1)
        units = (_product(self.hidden.weight, features.T).T + self.hidden.bias).relu()
        return self.last(units * self._units if self.training else units)

    def pooled(self, images: torch.Tensor) -> torch.Tensor:
        """Return `max_pool2d(second(relu(first(images))), 2)`. A tile of 8 x 8 pixels gives 2 x 2 values."""
        blank, tiles = images.min(), images.flatten(1)[:, _TILES].view(-1, 64)
        # All blank tiles give the same, so only one is computed.
        has_ink = tiles.amax(1) > blank
        pixels = torch.cat([blank.expand(1, 64), tiles[has_ink]]).T.contiguous()
        patches = torch.cat([pixels.index_select(0, _PATCHES).view(9, -1), torch.ones(1, 36 * pixels.shape[1])]).T
        maps = _product(patches, torch.cat([self.first.weight.view(32, 9), self.first.bias[:, None]], 1).T).relu_()
        kernels = (_KERNELS @ self.second.weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, 32, 64)
        products = _product(_product(_INPUTS, maps.view(36, -1)).view(36, -1, 32), kernels)
        windows = _product(_OUTPUTS, products.view(36, -1)).view(1, 4, -1, 64).permute(0, 3, 1, 2)
        pooled = functional.max_pool2d(windows, (4, 1)).permute(0, 2, 3, 1).view(-1, 64)
        places = (has_ink.cumsum(0) * has_ink).view(-1, 6, 1, 6, 1) + torch.arange(4).view(2, 1, 2) * pixels.shape[1]
        return (pooled.index_select(0, places.flatten()) + self.second.bias).view(-1, 12, 12, 64).permute(0, 3, 1, 2)
