"""Differential privacy at the level of a client."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from .base import Defense, RuleContext, Updates, Vector
from .geometry import clip_rows, gaussian, norm, norms, shrinkage

_NOT_COVERED = (
    " It does not cover what the first model had learned already, buffers such as BatchNorm's statistics, or published "
    "metadata: who took part, sample counts, accuracies, losses and digests. In an experiment the noise follows from "
    "the seed, so the run repeats and is not itself private."
)


@dataclass(frozen=True)
class GaussianMechanism(Defense):
    """The settings and the accounting that `server-dp` and `client-dp` share."""

    max_norm: Annotated[float, Field(gt=0)] = 1.0
    noise_multiplier: Annotated[float, Field(ge=1e-6)] = 1.0
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    covers: ClassVar[str]

    def epsilon(self, releases: int) -> float:
        """Return ε for a client whose update was used this often. Cohorts are public, so sampling amplifies nothing."""
        from dp_accounting import get_epsilon_gaussian

        if not releases:
            return 0.0
        return float(get_epsilon_gaussian(self.noise_multiplier / math.sqrt(releases), self.delta))


@dataclass(frozen=True)
class ServerDp(GaussianMechanism):
    """The server clips each update, averages with equal weights, and adds Gaussian noise.

    The noise has the deviation noise_multiplier * max_norm / n.

    Source: McMahan et al., "Learning Differentially Private Recurrent Language Models", 2018.
    """

    needs_secret = needs_single_updates = True
    covers = (
        "The trained tensors of the global models, against replacing one client's updates by zeros, for the client "
        "included most often. The server, and whoever reads the local models in nodes/, sees the updates unprotected."
    ) + _NOT_COVERED

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        weights[:] = 1
        return clip_rows(updates, norms(updates), self.max_norm)

    def after(self, update: Vector, context: RuleContext) -> Vector:
        assert context.secret_rng
        std = self.noise_multiplier * self.max_norm / len(context.node_ids)
        return np.asarray(update + gaussian(context.secret_rng, std, len(update)))


@dataclass(frozen=True)
class ClientDp(GaussianMechanism):
    """Each client clips its own update and adds Gaussian noise of the deviation noise_multiplier * max_norm.

    Source: Naseri, Hayes and De Cristofaro, "Local and Central Differential Privacy for Robustness and
    Privacy in Federated Learning", 2022.
    The noise here is on the whole update, not on each step of SGD as there.
    """

    covers = (
        "The trained tensors of one client's local models, also from the server, against replacing its updates by "
        "zeros, for the client that published most often."
    ) + _NOT_COVERED

    def on_client(self, update: Vector, rng: np.random.Generator) -> Vector:
        noise = gaussian(rng, self.noise_multiplier * self.max_norm, len(update))
        return np.asarray(update * shrinkage(norm(update), self.max_norm) + noise)
