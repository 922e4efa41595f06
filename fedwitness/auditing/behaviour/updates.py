"""Updates that are empty, copied, old, or far from the others of their round."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses import faults
from fedwitness.fl_nodes.defenses.traces import Trace
from fedwitness.fl_nodes.weights import UnusableModel, Weights, flatten, load_weights

from ..findings import Place
from ..rounds import Published
from .patterns import Pattern
from .sketches import Sketcher

# Two updates this close, as a share of their length, are one.
_COPY = 0.02
# An update is compared with all others in blocks of this size.
_BLOCK = 512


@dataclass(frozen=True)
class _Update:
    record: records.LocalModel
    place: Place
    sketch: NDArray[np.float64]
    length: float
    trace: Trace


class Updates:
    """It keeps one sketch for each client. Whomever localisation accuses, it suspects."""

    def __init__(self, task: records.Task, localiser: faults.Localiser) -> None:
        self._task = task
        self._localiser = localiser
        self._sketch = Sketcher()
        self._last: dict[str, tuple[str, str | None, NDArray[np.float64]]] = {}
        self._copied, self._stale = Pattern(), Pattern()
        self._by_signal = {"short": Pattern(), "long": Pattern(), "separation": Pattern()}

    def see(
        self, opening: Published[records.GlobalModel], models: Sequence[Published[records.LocalModel]], place: Place
    ) -> None:
        """Models that are missing or unusable are other levels' business."""
        updates = []
        tensors = self._task.model.tensors
        if opened_with := self._load(opening):
            judge = faults.Judge(tensors, base := flatten(opened_with, tensors))
            with np.errstate(all="ignore"):
                for model in models:
                    if local := self._load(model):
                        length = float(np.linalg.norm(sketch := self._sketch(step := flatten(local, tensors) - base)))
                        trace = judge.trace_with_buffers(step, local)
                        updates.append(_Update(model.record, place.at(model.block), sketch, length, trace))
                rounding = 2 * float(np.finfo(base.dtype).eps * np.linalg.norm(self._sketch(base)))
        if len(updates) >= faults.LEAST_CLIENTS:
            self._see_faults(judge, updates)
        else:
            self._localiser.miss([faults.Claim.of(model.record) for model in models])
            for update in updates:
                self._see_empty(update)
        # A client with one batch has no noise of its own, so it may repeat itself, and Adam sends little but its signs.
        settings: dict[str, Any] = opening.record.hyperparameters
        batch_size = settings["batch_size"] if isinstance(settings.get("batch_size"), int) else 0
        moved = [update for update in updates if 0 < update.length < np.inf]
        noisy = [update for update in moved if update.record.num_samples > batch_size]
        for update in moved:
            self._see_age(update, rounding, is_noisy=update.record.num_samples > batch_size)
        if len(comparable := noisy if settings.get("optimizer") == "adam" else moved) > 1:
            self._see_copies(comparable)

    def conclude(self) -> None:
        empty, long, faulty = (list(pattern.found()) for pattern in self._by_signal.values())
        for place, client, message in empty:
            place.suspect("empty-update", client, message)
        for place, client, message in self._copied.found():
            place.suspect("copied-update", client, message)
        for place, client, message in self._stale.found():
            place.suspect("stale-update", client, message)
        for place, client, message in long:
            place.suspect("outlying-update", client, message)
        plainer: dict[str, int] = {}
        for place, client, _ in (*empty, *long, *self._stale.found()):
            plainer[client] = min(place.round_id or 0, plainer.get(client, records.MAX_ROUNDS))
        for place, client, message in faulty:
            if plainer.get(client, records.MAX_ROUNDS + 1) > (place.round_id or 0):
                place.suspect("faulty-update", client, message)

    def _load(self, model: Published[records.GlobalModel] | Published[records.LocalModel]) -> Weights | None:
        tensors = self._task.model.tensors
        if model.file and model.record.size <= self._task.max_model_size and not all(t.buffer for t in tensors):
            with suppress(UnusableModel):
                return load_weights(model.file, tensors)
        return None

    def _see_age(self, update: _Update, rounding: float, is_noisy: bool) -> None:
        record, client, evidence = update.record, update.record.node_id, None
        sha256, base, sketch = self._last.get(client, ("", record.base_sha256, update.sketch))
        if base != record.base_sha256 and update.length > 1000 * rounding:
            if sha256 == record.sha256:
                evidence = f"{client} sent its last model again, though the global one had changed"
            elif is_noisy and (gap := float(np.linalg.norm(update.sketch - sketch))) <= rounding:
                evidence = f"{client} sent its last update again, to within {gap / update.length:.1g} of its length"
        self._stale.see(client, update.place, evidence)
        self._last[client] = record.sha256, record.base_sha256, update.sketch

    def _see_empty(self, update: _Update) -> None:
        """With too few to compare, only an update of nothing at all shows."""
        client, is_empty = update.record.node_id, not (update.length or faults.Claim.of(update.record).has_learnt())
        self._by_signal["short"].see(client, update.place, f"the update of {client} is empty" if is_empty else None)

    def _see_faults(self, judge: faults.Judge, updates: list[_Update]) -> None:
        claims = [faults.Claim.of(update.record) for update in updates]
        verdicts = self._localiser.see(judge, [update.trace for update in updates], claims)
        for update, verdict in zip(updates, verdicts, strict=True):
            client, place = update.record.node_id, update.place
            evidence = f"localisation gives {client} a score of {verdict.score:.1f}, as {verdict.reason}"
            for signal, pattern in self._by_signal.items():
                pattern.see(client, place, evidence if verdict.is_faulty and verdict.signal == signal else None)
            if verdict.is_faulty:
                place.report.accused.setdefault((self._task.task_id, update.record.round_id), {})[client] = (
                    verdict.reason
                )

    def _see_copies(self, updates: list[_Update]) -> None:
        sketches, lengths = np.stack([u.sketch for u in updates]), np.array([u.length for u in updates])
        for start in range(0, len(updates), _BLOCK):
            rows = slice(start, start + _BLOCK)
            with np.errstate(all="ignore"):
                squares = lengths[rows, None] ** 2 + lengths**2 - 2 * sketches[rows] @ sketches.T
                gaps = np.sqrt(np.maximum(squares, 0)) / lengths[rows, None]
            np.fill_diagonal(gaps[:, start:], np.inf)
            for update, own in zip(updates[rows], gaps, strict=True):
                client, twin = update.record.node_id, updates[int(own.argmin())].record.node_id
                evidence = f"the updates of {client} and {twin} differ by {own.min():.2%} of their length"
                self._copied.see(client, update.place, evidence if own.min() <= _COPY else None)
