"""Computes the ε of Gaussian noise, and the noise for a target ε, with Google's dp-accounting."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context
from functools import cache

#: With sampling, the accountant cuts off tails of 1e-15 and counts them in δ, so δ must be well above that.
LEAST_SAMPLED_DELTA = 1e-12
#: The most noisy steps of one client in a task. The time to calibrate the noise grows with them.
MOST_STEPS = 200_000
# Below this noise, the privacy loss distribution grows too large to compute, and ε is in the hundreds anyway.
_LEAST_SAMPLED_NOISE = 0.1
# A calibrated noise multiplier is rounded up to four digits, so that it is the same on any CPU.
_ROUNDING = Context(prec=4, rounding=ROUND_CEILING)


@dataclass(frozen=True)
class NoisySteps:
    """`count` sums with Gaussian noise. Each sum includes each record, or client, with the chance `sample_rate`."""

    count: int
    noise_multiplier: float
    sample_rate: float = 1.0


@cache
def epsilon_of(*parts: NoisySteps, delta: float) -> float:
    """Return the ε of all these steps together: exact without sampling, and otherwise a close upper bound.

    >>> round(epsilon_of(NoisySteps(1000, 1.0, 0.01), delta=1e-5), 2)
    1.83
    """
    import dp_accounting

    if not (parts := tuple(part for part in parts if part.count)):
        return 0.0
    together = math.fsum(part.count / part.noise_multiplier**2 for part in parts) ** -0.5
    unsampled = float(dp_accounting.get_epsilon_gaussian(together, delta))
    if all(p.sample_rate == 1 for p in parts) or any(p.noise_multiplier < _LEAST_SAMPLED_NOISE for p in parts):
        return unsampled
    if delta < LEAST_SAMPLED_DELTA:
        raise ValueError(f"with sampling, delta must be at least {LEAST_SAMPLED_DELTA:g}, not {delta:g}")
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=min(map(_grid_width, parts)))
    for part in parts:
        gaussian = dp_accounting.GaussianDpEvent(part.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(part.sample_rate, gaussian), part.count)
    return min(unsampled, float(accountant.get_epsilon(delta)))


@cache
def noise_for(epsilon: float, delta: float, count: int, sample_rate: float = 1.0) -> float:
    """Return the least noise multiplier, to four digits, with which `count` steps spend at most `epsilon`."""
    from dp_accounting import get_sigma_gaussian

    steps = NoisySteps(max(1, count), 1.0, sample_rate)

    def excess(noise: float) -> float:
        return epsilon_of(replace(steps, noise_multiplier=noise), delta=delta) - epsilon

    noise = float(get_sigma_gaussian(epsilon, delta)) * math.sqrt(steps.count)
    rounded = _ROUNDING.create_decimal(noise if sample_rate == 1 else _root_below(excess, noise))
    while excess(float(rounded)) > 0:
        rounded = _ROUNDING.next_plus(rounded)
    return float(rounded)


def _root_below(excess: Callable[[float], float], start: float) -> float:
    """Find where `excess`, which falls as the noise grows, crosses 0. It does so at `start` or below."""
    from scipy.optimize import brentq

    high = 1.001 * start
    while excess(low := high / 2) <= 0:
        high = low
    return float(brentq(excess, low, high, rtol=1e-5))


def _grid_width(steps: NoisySteps) -> float:
    """Choose the accountant's resolution: a tenth of the deviation of one step's privacy loss.

    Any width gives an upper bound. This one is quick, and adds under 1% in the usual ranges.
    """
    inverse = 1 / steps.noise_multiplier
    deviation = min(steps.sample_rate * math.sqrt(math.expm1(inverse**2)), inverse)
    return min(max(deviation / 10, 1e-4), 0.1)
