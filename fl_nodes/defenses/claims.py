"""What a client says of its training, and how much noise that excuses in its update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedwitness.chaincode.records import LocalModel

from .base import Vector

# With less loss than this, or than a tenth of the median, a client has nothing left to learn.
_CONVERGED = 0.01


@dataclass(frozen=True)
class Claim:
    """What a client says of its training. A false figure can excuse its own update, but accuses nobody else."""

    samples: int
    accuracy: float | None = None
    loss: float | None = None
    batch_size: float | None = None
    steps: float | None = None
    learning_rate: float | None = None
    #: The global model's score on the client's test samples, where the metric is not accuracy.
    base_score: float | None = None
    #: Whether its gradients were corrected by an outdated control variate. The server's record shows this.
    has_stale_variate: bool = False

    @classmethod
    def of(cls, record: LocalModel) -> "Claim":
        def setting(name: str, least: float) -> float | None:
            value = record.hyperparameters.get(name)
            return value if isinstance(value, int | float) and value >= least else None

        settings = setting("batch_size", 1), setting("steps", 1), setting("learning_rate", 1e-30)
        return cls(record.num_samples, record.training_accuracy, record.training_loss, *settings, record.base_score)

    def has_converged(self, median_loss: float | None = None) -> bool:
        """Whether it has so little loss left that an honest update may be next to nothing."""
        return self.loss is not None and self.loss < max(_CONVERGED, (median_loss or 0) / 10)


def median_claim(claims: Sequence[float | None]) -> float | None:
    """Return the median claim, or None if most clients make none."""
    given = [claim for claim in claims if claim is not None]
    return float(np.median(given)) if 2 * len(given) > len(claims) else None


def last_batch(samples: int, batch_size: float | None, has_batch_norm: bool = False) -> float:
    """Return the factor by which the noise of a small last batch may lengthen an update."""
    if not batch_size or samples < batch_size or not (last := samples % batch_size):
        return 1.0
    if has_batch_norm and last >= 2:  # It divides by the deviation of those few.
        return batch_size / (last - 1)
    return math.sqrt(1 + batch_size / last / math.ceil(samples / batch_size))


def noise_of_few(claims: Sequence[Claim]) -> Vector:
    """Return the factor by which having few samples may lengthen each update, where all take the same steps.

    A client that sees fewer different samples averages less noise away, and no longer makes up for it by fewer steps.
    """
    steps, batch_size = (
        median_claim([claim.steps for claim in claims]),
        median_claim([claim.batch_size for claim in claims]),
    )
    if not (steps and batch_size):
        return np.ones(len(claims))
    seen = np.clip([claim.samples for claim in claims], 1.0, steps * batch_size)
    return np.asarray(np.sqrt(np.maximum(np.median(seen) / seen, 1)))


def noise_of_dp_sgd(claims: Sequence[Claim]) -> Vector:
    """Return the factor by which each update may be longer than the median one under DP-SGD, for its sample count.

    The gradients grow with the steps. A given noise grows with their root over the expected batch, and a noise that is
    calibrated to a target ε with the steps over the samples.
    """
    samples = np.maximum([claim.samples for claim in claims], 1.0)
    batches = np.ceil(samples / (median_claim([claim.batch_size for claim in claims]) or 1))
    steps = np.ones(len(claims)) if median_claim([claim.steps for claim in claims]) else batches
    growth = np.stack([steps, np.sqrt(steps) * batches / samples, steps / samples])
    most = (growth / np.median(growth, axis=1, keepdims=True)).max(axis=0)
    return np.asarray(np.maximum(most / np.maximum(samples / np.median(samples), 1), 1))
