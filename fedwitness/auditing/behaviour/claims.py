"""Figures that a client signed, and that do not fit each other."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedwitness.chaincode import records

from ..findings import Place
from ..rounds import Published
from .attendance import LEVEL
from .patterns import Pattern

# A loss for each error stands out at this many times the round's median, and this many median deviations from it.
_ODD_RATIO, _ODD_DEVIATIONS = 5.0, 6.0
_LEAST_CLIENTS = 3
# An accuracy may have been worked out in float32.
_PRECISION = 2e-7
_ENOUGH_COUNTS = 30


@dataclass
class _Counts:
    """An accuracy on n samples is a whole number of n-ths. If n is overstated, those share its false factor."""

    place: Place
    samples: int
    right: set[int] = field(default_factory=set)


class Claims:
    def __init__(self) -> None:
        self._accuracy = Pattern(least=3, share=0.5)
        self._uncountable = Pattern(least=3, share=0.5)
        self._counts: dict[str, _Counts] = {}
        self._fits: Counter[bool] = Counter()

    def see(self, models: Sequence[Published[records.LocalModel]], place: Place) -> None:
        claims = [(model.record, place.at(model.block)) for model in models if model.record.num_samples]
        for record, own_place in claims:
            self._see_count(record, own_place)
        self._see_losses([(r, p) for r, p in claims if r.training_accuracy is not None and (r.training_loss or 0) > 0])

    def conclude(self) -> None:
        for place, client, message in self._accuracy.found():
            place.suspect("implausible-accuracy", client, message)
        # A learner may reckon its accuracy in another way, and then most claims are no whole number.
        if self._fits[True] > self._fits[False]:
            for place, client, message in self._uncountable.found():
                place.suspect("implausible-samples", client, message)
        for client, counts in self._counts.items():
            factor, rounds = math.gcd(counts.samples, *counts.right), len(counts.right)
            if factor < 2 or rounds < 3:
                continue
            chance = factor**-rounds * (1 + factor / (rounds - 1))  # Of this common factor or any larger.
            if chance * len(self._counts) <= LEVEL:
                counts.place.suspect(
                    "implausible-samples",
                    client,
                    f"{client} claims {counts.samples} samples, but each of its {rounds} different training accuracies "
                    f"is a whole number out of {counts.samples // factor}. That has a chance of {chance:.1g} at most.",
                )

    def _see_count(self, record: records.LocalModel, place: Place) -> None:
        client, samples, accuracy = record.node_id, record.num_samples, record.training_accuracy
        if accuracy is None or accuracy in (0, 1) or samples * _PRECISION > 0.01:
            return
        right = round(accuracy * samples)
        self._fits[fits := abs(accuracy - right / samples) <= _PRECISION] += 1
        odd = (
            f"{client} claims a training accuracy of {accuracy:.6g} on {samples} samples, which no count of them gives"
        )
        self._uncountable.see(client, place, None if fits else odd)
        counts = self._counts.setdefault(client, _Counts(place, samples))
        if fits and samples == counts.samples and len(counts.right) < _ENOUGH_COUNTS:
            counts.right.add(right)

    def _see_losses(self, claims: list[tuple[records.LocalModel, Place]]) -> None:
        """Honest clients pay much the same loss for each error. One that hides its errors seems to pay far more."""
        if len(claims) < _LEAST_CLIENTS:
            return
        losses, accuracies, samples = np.array(
            [(r.training_loss, r.training_accuracy, r.num_samples) for r, _ in claims]
        ).T
        prices = np.log(losses) - np.log(1 - accuracies + 1 / samples)
        excess = prices - np.median(prices)
        bar = max(math.log(_ODD_RATIO), _ODD_DEVIATIONS * float(np.median(np.abs(excess))))
        # A client with hardly any loss may well make no error at all.
        for (record, place), over, matters in zip(claims, excess, losses > np.median(losses) / 2, strict=True):
            odd = (
                f"{record.node_id} claims a training accuracy of {record.training_accuracy:.3f} with a loss of "
                f"{record.training_loss:.3g}: for each error, {math.exp(min(over, 700)):.3g} times the median client's"
            )
            self._accuracy.see(record.node_id, place, odd if over > bar and matters else None)
