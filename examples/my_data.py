import numpy as np

import fedwitness


def blobs(classes: int = 4):
    """Points in a plane, around one centre for each class."""
    rng = np.random.default_rng(0)
    y = rng.integers(classes, size=3000)
    angles = 2 * np.pi * y / classes
    x = np.column_stack([np.cos(angles), np.sin(angles)]) + rng.normal(0, 0.25, (3000, 2))
    return fedwitness.DataSet(fedwitness.Samples(x[:2400], y[:2400]), fedwitness.Samples(x[2400:], y[2400:]), classes)
