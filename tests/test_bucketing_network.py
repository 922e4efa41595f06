"""The network of scripts/reproduce_bucketing.py skips blank pixels, and must still compute what PyTorch does."""

import pytest
import torch
from torch.nn import functional

from fedwitness.fl_nodes.data.sets.mnist import MnistSample

pytest.importorskip("numba", reason="scripts/reproduce_bucketing.py needs Numba")


def test_the_pooled_maps_and_their_gradients_are_pytorchs():
    from scripts.bucketing.network import Network

    source = MnistSample()
    digits = torch.tensor(source.shape(source.fetch(lambda *_: None)).train.x[:6]).reshape(-1, 1, 28, 28)
    torch.manual_seed(0)
    blank_and_full = torch.zeros(1, 1, 28, 28), 255 * torch.rand(1, 1, 28, 28)
    images = (torch.cat([digits, *blank_and_full]) / 255 - 0.1307) / 0.3081
    network = Network()
    weights = [*network.first.parameters(), *network.second.parameters()]

    ours = network.pooled(images)
    plain = functional.max_pool2d(network.second(network.first(images).relu()), 2)

    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)
    from_above = torch.randn_like(plain)
    for found, expected in zip(
        *(torch.autograd.grad(maps, weights, from_above) for maps in (ours, plain)), strict=True
    ):
        assert (found - expected).norm() < 1e-4 * expected.norm()
