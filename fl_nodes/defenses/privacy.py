"""The defences that give differential privacy: for each client, or for each of a client's records."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from ..learning.engine import Hyperparameters
from .accounting import LEAST_SAMPLED_DELTA, MOST_STEPS, NoisySteps, epsilon_of, noise_for
from .base import Defense, RuleContext, Updates, Vector
from .geometry import clip_rows, gaussian, norm, norms, shrinkage

DEFAULT_NOISE = 1.0

_FROM_THE_SEED = " In an experiment the noise follows from the seed, so the run repeats and is not itself private."
_NOT_COVERED = (
    " It does not cover what the first model had learned already, buffers such as BatchNorm's statistics, or published "
    "metadata: who took part, sample counts, accuracies, losses and digests."
) + _FROM_THE_SEED


@dataclass(frozen=True)
class GaussianMechanism(Defense):
    """The settings that `server-dp`, `client-dp` and `dp-sgd` share.

    A scenario gives `noise_multiplier` or a target `epsilon`. With neither, the noise multiplier is 1.
    """

    max_norm: Annotated[float, Field(gt=0)] = 1.0
    noise_multiplier: Annotated[float, Field(ge=1e-6)] | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    epsilon: Annotated[float, Field(ge=1e-3, le=1000)] | None = None
    #: What its ε protects, and from whom, for summary.json.
    covers: ClassVar[str]
    accountant: ClassVar[str] = (
        "dp-accounting, exact for a composed Gaussian mechanism, with no amplification by sampling"
    )

    def exposure(self, settings: Hyperparameters, num_samples: int) -> tuple[int, float]:
        """Return how many noisy sums a client's round makes, and the chance of being in each.

        Cohorts are public, so their sampling hides nothing.
        """
        return 1, 1.0

    def require_few_steps(self, rounds: int, settings: Hyperparameters, num_samples: int) -> None:
        """Raise `ValueError` if a client would take more steps in all `rounds` than can be accounted for."""
        if (steps := rounds * self.exposure(settings, num_samples)[0]) > MOST_STEPS:
            raise ValueError(
                f"a client would take {steps:,} noisy steps in all rounds, and the limit is {MOST_STEPS:,}. "
                "Use a larger batch_size, or fewer epochs, steps or rounds"
            )

    def round_cost(self, rounds: int, settings: Hyperparameters, num_samples: int) -> NoisySteps:
        """Return the noisy steps that a client takes in one of a task's `rounds`. Raises `ValueError` if too many."""
        self.require_few_steps(rounds, settings, num_samples)
        count, sample_rate = self.exposure(settings, num_samples)
        return NoisySteps(count, self.noise(rounds * count, sample_rate), sample_rate)

    def noise(self, count: int, sample_rate: float = 1.0) -> float:
        """Return the noise multiplier: the given one, or the least that meets the target over `count` noisy sums.

        A task may declare both. Its noise then counts only if it meets its target, so an audit's replay checks that.
        """
        if self.epsilon is None:
            return self.noise_multiplier or DEFAULT_NOISE
        if given := self.noise_multiplier:
            spent = epsilon_of(NoisySteps(count, given, sample_rate), delta=self.delta)
            if spent <= self.epsilon * (1 + 1e-6):
                return given
        return noise_for(self.epsilon, self.delta, count, sample_rate)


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
        std = self.noise(context.task.rounds if context.task else 1) * self.max_norm / len(context.node_ids)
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

    def for_rounds(self, rounds: int) -> Self:
        """Return the defence with its noise calibrated for a task of this many rounds."""
        return replace(self, noise_multiplier=self.noise(rounds))

    def on_client(self, update: Vector, rng: np.random.Generator) -> Vector:
        noise = gaussian(rng, self.noise(1) * self.max_norm, len(update))
        # An update that cannot be clipped counts as zeros. The server's weights decide whether training diverges.
        if not np.isfinite(length := norm(update)):
            return noise
        return np.asarray(update * shrinkage(length, self.max_norm) + noise)


@dataclass(frozen=True)
class DpSgd(GaussianMechanism):
    """In each step of training, a client clips every record's gradient and adds Gaussian noise to their sum.

    Batches are drawn by Poisson sampling. The noise has the deviation noise_multiplier * max_norm. The client
    publishes no accuracy or loss.

    Source: Abadi et al., "Deep Learning with Differential Privacy", 2016.
    """

    delta: Annotated[float, Field(ge=LEAST_SAMPLED_DELTA, lt=1)] = 1e-5
    accountant = "dp-accounting, the privacy loss distribution of a Poisson-sampled Gaussian mechanism, an upper bound"
    covers = (
        "Each training record, in all of its client's models and also from the server, against replacing its "
        "gradients by zeros, for the client that spent most. It does not cover who took part, the clients' sample "
        "counts, the task's scaling and encoding of the data, the server's own scores, or what the first model had "
        "learned already."
    ) + _FROM_THE_SEED

    def exposure(self, settings: Hyperparameters, num_samples: int) -> tuple[int, float]:
        return settings.step_count(num_samples), settings.sample_rate(num_samples)

    def on_client(self, update: Vector, rng: np.random.Generator) -> Vector:
        """Send the update as it is, since the trainer has added the noise. Having this step makes a client run it."""
        return update
