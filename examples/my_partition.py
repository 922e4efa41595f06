import numpy as np


class Growing:
    """Each client has a few more samples than the one before."""

    def __call__(self, data, clients, each, rng):
        shares = np.linspace(1, 1.5, clients)
        ends = np.cumsum(shares)[:-1] / shares.sum() * len(data.train)
        return np.split(rng.permutation(len(data.train)), ends.astype(int))
