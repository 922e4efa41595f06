"""Small data sets whose targets are not classes."""

import numpy as np

from fedwitness.fl_nodes.data.samples import DataSet, Samples


def labelled(labels=3):
    """Rows of 4 features. A label says whether its feature is positive."""
    x = np.random.default_rng(0).normal(size=(97 + 65, 4)).astype(np.float32)
    return DataSet(Samples(x[:97], x[:97, :labels] > 0), Samples(x[97:], x[97:, :labels] > 0), targets="labels")


def counting():
    """Texts of 2 to 8 tokens that count upwards modulo 12, padded at the end."""
    rng = np.random.default_rng(0)
    mask = np.arange(8) < rng.integers(2, 9, (90, 1))
    samples = Samples.next_token((rng.integers(12, size=(90, 1)) + np.arange(8)) % 12 * mask, mask)
    return DataSet(samples[:70], samples[70:], vocabulary=12, targets="tokens")
