"""Made-up texts for the matrix's rows on text, since no real ones come with the package."""

import numpy as np

from fedwitness import DataSet, Samples

_WORDS, _CLASSES, _LENGTH = 400, 10, 20


def topics() -> DataSet:
    """Draw words by Zipf's law. A quarter of each text is from five words that belong to its class."""
    rng, count = np.random.default_rng(0), 5000
    shares, y = 1 / np.arange(1, _WORDS + 1), rng.integers(_CLASSES, size=count)
    common = rng.choice(_WORDS, (count, _LENGTH), p=shares / shares.sum())
    own = 100 + 5 * y[:, None] + rng.integers(5, size=common.shape)
    samples = Samples(2 + np.where(rng.random(common.shape) < 0.25, own, common), y)
    return DataSet(samples[1000:], samples[:1000], _CLASSES, vocabulary=_WORDS + 2)
