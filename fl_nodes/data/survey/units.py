"""Tells whether a silo has a column in another unit than the other silos, from its own sums and their total."""

import math

from .statistics import SIZE_STEPS, Sums

# A ratio of sizes that is always too much, as months are to years, and one that is if the values hardly overlap.
_FAR, _NEAR = 6.0, 1.8
_DEVIATIONS_APART = 1.25
# If a share p of the others has another unit, a silo lies sqrt(p / (1 - p)) of their deviations from their mean size.
# So above 1 most of them differ from it, and a silo on the side of the majority stays below.
_OUTSIDE = 1.3


def size_ratio(own: Sums, others: Sums) -> float | None:
    """Return how many times the others' size this silo's values are, if that suggests another unit."""
    if not (own.varying and others.varying):
        return None
    mean = others.sizes / others.varying
    deviation = math.sqrt(max(0.0, others.size_squares / others.varying - mean**2))
    if (distance := abs(own.sizes - mean)) <= _OUTSIDE * deviation:
        return None
    if distance < SIZE_STEPS * math.log2(_NEAR if _are_apart(own, others.mean, others.deviation) else _FAR):
        return None
    return float(2 ** max(-1000.0, min(1000.0, (own.sizes - mean) / SIZE_STEPS)))


def ratio_to_agreed(own: Sums, mean: float, deviation: float) -> float | None:
    """Like `size_ratio`, with only the agreed mean and deviation to go by."""
    if not (own.varying and _are_apart(own, mean, deviation)):
        return None
    ratio = math.hypot(own.mean, own.deviation) / math.hypot(mean, deviation)
    return None if not ratio or 1 / _NEAR < ratio < _NEAR else ratio


def ratio_below_agreed(own: Sums, mean: float) -> float | None:
    """Return the ratio to the agreed mean if the values are far smaller, which a wide deviation would hide."""
    size = max(own.size, math.hypot(own.mean, own.deviation)) if own.varying else math.inf
    return size / abs(mean) if _FAR * size < abs(mean) else None


def _are_apart(own: Sums, mean: float, deviation: float) -> bool:
    return abs(own.mean - mean) > _DEVIATIONS_APART * (own.deviation + deviation)
