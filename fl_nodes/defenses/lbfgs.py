"""Estimates how an update changes with the global model, by the compact form of L-BFGS."""

from collections.abc import Sequence

import numpy as np

from ..weights import blocks
from .base import Vector
from .geometry import combine

# What another CPU's rounding may change in an inner product, as a share of the largest.
_ROUNDING = 1e-11
# Eigenvalues below this share of the largest fade out, so that steps which repeat each other do no harm.
_DAMPING = 1e-10


class Hessian:
    """The estimate from `pairs` of a step of the model and the change in the aggregate that followed, oldest first.

    With no pair to go by, it is 0. The formula is that of Byrd, Nocedal and Schnabel (1994).
    """

    def __init__(self, pairs: Sequence[tuple[Vector, Vector]]) -> None:
        self._vectors = [step for step, _ in pairs] + [change for _, change in pairs]
        if not (count := len(pairs)):
            return
        parts = (np.stack([vector[part] for vector in self._vectors]) for part in blocks(len(self._vectors[0])))
        with np.errstate(all="ignore"):
            products = sum((part @ part.T for part in parts), np.zeros((2 * count, 2 * count)))
            self._sigma = products[count - 1, -1] / products[count - 1, count - 1]
            # Scaling a pair changes no result, and steps of length 1 keep the matrix well conditioned.
            scales = np.tile(products.diagonal()[:count] ** -0.5, 2)
            unit = products * np.outer(scales, scales)
            mixed, factors = unit[:count, count:], np.repeat([self._sigma, 1.0], count)
            lower, self._scales = np.tril(mixed, -1), scales * factors
            middle = np.block([[self._sigma * unit[:count, :count], lower], [lower.T, -np.diag(mixed.diagonal())]])
            gram = unit * np.outer(factors, factors)
        if not (np.isfinite(middle).all() and np.isfinite(gram).all() and middle.any()):
            self._vectors = []
            return
        values, axes = np.linalg.eigh(middle)
        shares = values / (largest := np.abs(values).max())
        inverse = (axes * (shares / (shares**2 + _DAMPING**2))) @ axes.T
        self._inverse = inverse / largest
        # To first order, this times the length of the solution bounds what rounding in `middle` does to a product.
        rounding = _ROUNDING * max(1, np.sqrt(gram.diagonal().max()) / largest)
        self._sensitivity = rounding * np.sqrt(np.abs(np.trace(inverse @ gram @ inverse)))

    def times(self, step: Vector) -> tuple[Vector, float]:
        """Return the change that this step should bring, and a bound on the length of its rounding error."""
        if self._vectors:
            with np.errstate(all="ignore"):
                solution = self._inverse @ (self._scales * [vector @ step for vector in self._vectors])
                change = combine([step, *self._vectors], [self._sigma, *(-self._scales * solution)])
                if np.isfinite(change @ change):
                    return change, float(self._sensitivity * np.linalg.norm(solution))
        return np.zeros(len(step)), 0.0
