"""Suspects updates that are empty, copied, repeated, or far from the others of their round."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses.base import Vector
from fedwitness.fl_nodes.defenses.claims import Claim
from fedwitness.fl_nodes.defenses.faults import COPY_GAP, STALE_VARIATES, Localiser, with_stale_variates
from fedwitness.fl_nodes.defenses.judge import LEAST_MOVED, Verdict, has_gradient_noise
from fedwitness.fl_nodes.defenses.traces import rounding_error, values_moved
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.model_file import ModelFile
from fedwitness.fl_nodes.weights import UnusableModel, precision_of

from ..context import AuditContext
from ..findings import Finding, Location
from ..patterns import Pattern
from ..sketches import Sketcher
from .base import Check, location_of

# Within this share of their length, two updates are the same, but for the rounding of the comparison.
_SAME = 1e-6
# Where all updates are alike, a copy is within this share of the distance to the others.
_MUCH_NEARER = 0.1
# Updates are compared with all others in batches of this size.
_BATCH = 512


@dataclass(frozen=True)
class _Update:
    record: records.LocalModel
    at: Location
    sketch: NDArray[np.float64]
    length: float
    #: How many values rounding has left of it. Infinite for an update of ordinary size.
    moved: float


class UpdatesCheck(Check):
    """Suspects whomever localisation accuses, and finds copies and repeats. It keeps one sketch for each client."""

    codes = (
        "empty-update",
        "outlying-update",
        "faulty-update",
        "copied-update",
        "stale-update",
        "needs-classes",
        "stale-variates",
        "gradient-noise",
    )
    covers = (records.LocalModel,)

    def __init__(self) -> None:
        self._localiser = Localiser()
        self._sketch = Sketcher()
        self._rounds_with_stale_variates = 0
        # The most values that an update moved, in the last round in which any did.
        self._last_moved = np.inf
        self._previous: dict[str, tuple[str, str | None, NDArray[np.float64]]] = {}
        self._copied, self._stale = Pattern("copied-update"), Pattern("stale-update")
        self._by_signal = {
            "short": Pattern("empty-update"),
            "long": Pattern("outlying-update"),
            "separation": Pattern("faulty-update"),
        }

    def on_round(self, round: Round, context: AuditContext) -> Iterable[Finding]:
        # A repair's rounds are measured against its parent's first.
        if context.task.secure or (context.is_inherited(round) and self._localiser.first):
            return ()
        task, load, updates = context.task, partial(_load, context), []
        origin = model.vector() if (model := load(round.global_record.record)) else None
        rounding = 0.0 if origin is None else rounding_error(task.model.tensors, origin)

        def sketch_update(record: records.LocalModel, update: Vector) -> None:
            sketch, at = self._sketch(update), location_of(round.models[record.node_id])
            length = float(np.linalg.norm(sketch))
            updates.append(_Update(record, at, sketch, length, values_moved(update, length, rounding)))

        verdicts = self._localiser.judge_round(task, round, origin, load, sketch_update)
        if origin is None or context.is_inherited(round):
            return ()
        self._rounds_with_stale_variates += bool(with_stale_variates(task, round))
        self._last_moved = max((update.moved for update in updates if update.length), default=self._last_moved)
        for update in updates:
            if verdicts:
                self._count_verdict(update, verdicts[update.record.node_id], context)
            else:
                self._count_if_empty(update)
        self._compare([update for update in updates if 0 < update.length < np.inf], round, origin, task)
        return ()

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        if (targets := context.task.targets) != "classes" and not context.task.secure:
            message = (
                f"The targets are {targets}, not classes, so updates were judged by their size and not their direction."
            )
            yield Location().note("needs-classes", None, message)
        if has_gradient_noise(context.task) and not context.task.secure:
            message = "Under dp-sgd an update is mostly noise, so updates were judged only for being long or empty."
            yield Location().note("gradient-noise", None, message)
        if rounds := self._rounds_with_stale_variates:
            yield Location().note("stale-variates", None, f"{STALE_VARIATES} This concerns {rounds} of the rounds.")
        empty, long, faulty = (pattern.suspicions() for pattern in self._by_signal.values())
        stale = self._stale.suspicions()
        yield from (*empty, *self._copied.suspicions(), *stale, *long)
        # A plainer finding that is as early explains a faulty update too.
        explained_from: dict[str | None, float] = {}
        for finding in (*empty, *long, *stale):
            explained_from[finding.node_id] = min(finding.round_id or 0, explained_from.get(finding.node_id, np.inf))
        yield from (f for f in faulty if (f.round_id or 0) < explained_from.get(f.node_id, np.inf))

    def _count_verdict(self, update: _Update, verdict: Verdict, context: AuditContext) -> None:
        client = update.record.node_id
        evidence = f"localisation gives {client} a score of {verdict.score:.1f}, as {verdict.reason}"
        for signal, pattern in self._by_signal.items():
            pattern.add(client, update.at, evidence if verdict.is_faulty and verdict.signal == signal else None)
        if verdict.is_faulty:
            accused = context.report.accused.setdefault((context.task.task_id, update.record.round_id), {})
            accused[client] = verdict.reason

    def _count_if_empty(self, update: _Update) -> None:
        """With too few updates to compare, only one that is exactly zero stands out, unless rounding explains it."""
        may_be_empty = Claim.of(update.record).has_converged() or self._last_moved < LEAST_MOVED
        client, is_empty = update.record.node_id, not (update.length or may_be_empty)
        self._by_signal["short"].add(client, update.at, f"the update of {client} is empty" if is_empty else None)

    def _compare(self, updates: list[_Update], round: Round, origin: Vector, task: records.Task) -> None:
        """Compare each update with its client's previous one, and with the others of its round."""
        asked: dict[str, Any] = round.global_record.record.hyperparameters
        batch_size = asked["batch_size"] if isinstance(asked.get("batch_size"), int) else 0
        precision = precision_of("bfloat16" if any(t.dtype == "bfloat16" for t in task.model.tensors) else origin.dtype)
        with np.errstate(all="ignore"):
            rounding = 2 * float(precision * np.linalg.norm(self._sketch(origin)))
        # A client with one batch has no noise of its own, so it may repeat itself, and Adam sends little but its signs.
        noisy = [update for update in updates if update.record.num_samples > batch_size]
        for update in updates:
            self._count_if_stale(update, rounding, is_noisy=update.record.num_samples > batch_size)
        comparable = [u for u in (noisy if asked.get("optimizer") == "adam" else updates) if u.moved >= LEAST_MOVED]
        if len(comparable) > 1:
            self._count_copies(comparable, has_common_drift=bool(task.algorithm or asked.get("weight_decay")))

    def _count_if_stale(self, update: _Update, rounding: float, is_noisy: bool) -> None:
        record, client, evidence = update.record, update.record.node_id, None
        sha256, base, sketch = self._previous.get(client, ("", record.base_sha256, update.sketch))
        if base != record.base_sha256 and update.length > 1000 * rounding:
            if sha256 == record.sha256:
                evidence = f"{client} sent its last model again, though the global one had changed"
            elif is_noisy and (gap := float(np.linalg.norm(update.sketch - sketch))) <= rounding:
                evidence = f"{client} sent its last update again, to within {gap / update.length:.1g} of its length"
        self._stale.add(client, update.at, evidence)
        self._previous[client] = record.sha256, record.base_sha256, update.sketch

    def _count_copies(self, updates: list[_Update], has_common_drift: bool) -> None:
        """Find each update's nearest neighbour.

        SCAFFOLD and weight decay move all clients alike. There, a copy must also be far nearer than the others are.
        The lower median gap stands for those, since no minority of attackers can make it their own.
        """
        sketches, lengths = np.stack([u.sketch for u in updates]), np.array([u.length for u in updates])
        for start in range(0, len(updates), _BATCH):
            rows = slice(start, start + _BATCH)
            with np.errstate(all="ignore"):
                squares = lengths[rows, None] ** 2 + lengths**2 - 2 * sketches[rows] @ sketches.T
                gaps = np.sqrt(np.maximum(squares, 0)) / lengths[rows, None]
            np.fill_diagonal(gaps[:, start:], np.inf)
            for update, own in zip(updates[rows], gaps, strict=True):
                client, nearest = update.record.node_id, updates[int(own.argmin())].record.node_id
                evidence = f"the updates of {client} and {nearest} differ by {own.min():.2%} of their length"
                bound = COPY_GAP
                if has_common_drift and own.min() <= COPY_GAP:
                    bound = max(_MUCH_NEARER * median_low(own[np.isfinite(own)].tolist()), _SAME)
                self._copied.add(client, update.at, evidence if own.min() <= min(bound, COPY_GAP) else None)


def _load(context: AuditContext, record: records.ModelRecord) -> ModelFile | None:
    """Return None for a model that is missing or unusable. Other checks report those."""
    task, file = context.task, context.file(record.sha256, record.node_id)
    if file and record.size <= task.max_model_size and not all(tensor.buffer for tensor in task.model.tensors):
        with suppress(UnusableModel):
            return ModelFile(file, task.model.tensors).checked()
    return None
