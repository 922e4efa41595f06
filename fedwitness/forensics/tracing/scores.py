"""Scores how far each contributor stands out from the others."""

import numpy as np
from scipy.stats import theilslopes

from fedwitness.fl_nodes.defenses.base import Vector

BOUND = 4.0
#: With fewer contributors, there is no majority to compare with.
FEWEST = 3


def scores(shares: Vector) -> Vector:
    """Score each row: a contributor's mean share a round of the mistakes' margin, and then of the references', if any."""
    own = shares[:, 0]
    if shares.shape[1] > 1 and np.ptp(shares[:, 1]):
        own = own - theilslopes(own, shares[:, 1]).slope * shares[:, 1]
    own = own - np.median(own)
    return np.asarray(own / (max(1.4826 * np.median(np.abs(own)), 0.5 * np.median(np.abs(shares[:, 0]))) or 1))
