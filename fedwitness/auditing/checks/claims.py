"""Suspects clients whose signed figures do not fit each other."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.traces import output_count
from fedwitness.fl_nodes.history import Round

from ..context import AuditContext
from ..findings import Finding, Location
from ..patterns import Pattern
from .attendance import LEVEL
from .base import Check, location_of

# A loss for each error stands out at this many times the round's median, and this many median deviations from it.
_ODD_RATIO, _ODD_DEVIATIONS = 5.0, 6.0
_LEAST_CLIENTS = 3
# An accuracy may have been worked out in float32.
_PRECISION = 2e-7
_ENOUGH_COUNTS = 30


@dataclass
class _Counts:
    """A client's counts of right answers. If it multiplied its sample count by a factor, they all share that factor."""

    at: Location
    samples: int
    right: set[int] = field(default_factory=set)


class ClaimsCheck(Check):
    """Compares each client's training accuracy with its loss and with its sample count."""

    codes = ("implausible-accuracy", "implausible-samples", "needs-classes")
    covers = (records.LocalModel,)

    def __init__(self) -> None:
        self._accuracy = Pattern("implausible-accuracy", least=3, share=0.5)
        self._uncountable = Pattern("implausible-samples", least=3, share=0.5)
        self._counts: dict[str, _Counts] = {}
        self._fits: Counter[bool] = Counter()

    def on_round(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        if context.is_inherited(round) or context.task.targets != "classes":
            return ()
        models = [round.models[client] for client in records.in_node_order(round.models)]
        claims = [(model.record, location_of(model)) for model in models if model.record.num_samples]
        most_scored = _most_scored(round.global_record.record.hyperparameters)
        for record, at in claims:
            if record.num_samples <= most_scored:
                self._add_count(record, at)
        if _has_cross_entropy(context.task):
            losses = [(r, at) for r, at in claims if r.training_accuracy is not None and (r.training_loss or 0) > 0]
            self._add_losses(losses, most_scored, output_count(context.task.model.tensors) in (1, 2))
        return ()

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        if context.task.secure:
            return
        if (targets := context.task.targets) != "classes":
            message = f"The targets are {targets}, not classes, so no claimed loss or sample count was tested."
            yield Location().note("needs-classes", None, f"{message} Those tests need a count of right answers.")
        elif not _has_cross_entropy(context.task):
            message = (
                "The task does not name the objective `classification`, and the ledger cannot show whether its loss is "
                "the plain cross-entropy. So no claimed accuracy was tested against the loss."
            )
            yield Location().note("needs-classes", None, message)
        yield from self._accuracy.suspicions()
        # A learner may compute its accuracy in another way, and then most claims are no whole number.
        if self._fits[True] > self._fits[False]:
            yield from self._uncountable.suspicions()
        for client, counts in self._counts.items():
            factor, rounds = math.gcd(counts.samples, *counts.right), len(counts.right)
            if factor < 2 or rounds < 3:
                continue
            chance = factor**-rounds * (1 + factor / (rounds - 1))  # Of this common factor or any larger.
            if chance * len(self._counts) <= LEVEL:
                yield counts.at.suspicion(
                    "implausible-samples",
                    client,
                    f"{client} claims {counts.samples} samples, but each of its {rounds} different training accuracies "
                    f"is a whole number out of {counts.samples // factor}. That has a chance of {chance:.1g} at most.",
                )

    def _add_count(self, record: records.LocalModel, at: Location) -> None:
        client, samples, accuracy = record.node_id, record.num_samples, record.training_accuracy
        if accuracy is None or accuracy in (0, 1) or samples * _PRECISION > 0.01:
            return
        right = round(accuracy * samples)
        self._fits[fits := abs(accuracy - right / samples) <= _PRECISION] += 1
        odd = (
            f"{client} claims a training accuracy of {accuracy:.6g} on {samples} samples, which no count of them gives"
        )
        self._uncountable.add(client, at, None if fits else odd)
        counts = self._counts.setdefault(client, _Counts(at, samples))
        if fits and samples == counts.samples and len(counts.right) < _ENOUGH_COUNTS:
            counts.right.add(right)

    def _add_losses(
        self, claims: list[tuple[records.LocalModel, Location]], most_scored: float, has_two_classes: bool
    ) -> None:
        """Compare the loss per error, which is alike for honest clients and far higher for one that hides errors."""
        if len(claims) < _LEAST_CLIENTS:
            return
        losses, accuracies, samples = np.array(
            [(r.training_loss, r.training_accuracy, min(r.num_samples, most_scored)) for r, _ in claims]
        ).T
        loss_per_error = np.log(losses) - np.log(1 - accuracies + 1 / samples)
        excess = loss_per_error - np.median(loss_per_error)
        bar = max(math.log(_ODD_RATIO), _ODD_DEVIATIONS * float(np.median(np.abs(excess))))
        # A client with hardly any loss may well make no error at all. With two classes, so may one that holds only the
        # class towards which the model leans, however unsure the model is. Its loss is then below the others'.
        least = np.median(losses) / (1 if has_two_classes else 2)
        for (record, at), over, matters in zip(claims, excess, losses > least, strict=True):
            odd = (
                f"{record.node_id} claims a training accuracy of {record.training_accuracy:.3f} with a loss of "
                f"{record.training_loss:.3g}: for each error, {math.exp(min(over, 700)):.3g} times the median client's"
            )
            self._accuracy.add(record.node_id, at, odd if over > bar and matters else None)


def _has_cross_entropy(task: records.Task) -> bool:
    """Whether the loss is known to fall with the errors. One with smoothed labels stays high without any."""
    return not task.objective or task.objective.name == "classification"


def _most_scored(asked: dict[str, Any]) -> float:
    """Return the most samples that a training accuracy covers. A fixed number of steps may end inside an epoch."""
    steps, batch_size = asked.get("steps"), asked.get("batch_size")
    return max(1, steps * batch_size) if isinstance(steps, int) and isinstance(batch_size, int) else math.inf
