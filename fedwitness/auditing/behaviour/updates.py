"""Updates that are empty, copied, old, or far from the others of their round."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.defenses import faults
from fedwitness.fl_nodes.weights import UnusableModel, flatten, load_weights

from ..findings import Place
from ..rounds import Published
from .patterns import Pattern
from .sketches import Sketcher

# As multiples of the length that is usual for a client's sample count.
_EMPTY, _LONG, _VERY_LONG = 0.01, 2.5, 6.0
# Two updates this close, as a share of their length, are one.
_COPY = 0.02
# A round has a common direction if the median cosine between its updates is this high.
_AGREEMENT = 0.3
# An update is compared with this many others' directions, and with all in blocks of this size.
_PEERS, _BLOCK = 100, 512
_LEAST_CLIENTS = 3
# A score of localisation at which one round is enough.
_PLAIN_FAULT = 2.0


@dataclass(frozen=True)
class _Update:
    record: records.LocalModel
    place: Place
    sketch: NDArray[np.float64]
    length: float
    trace: faults.Trace


class Updates:
    """It keeps one sketch for each client."""

    def __init__(self, task: records.Task) -> None:
        self._task = task
        self._sketch = Sketcher()
        self._last: dict[str, tuple[str, str | None, NDArray[np.float64]]] = {}
        self._empty, self._copied, self._stale = Pattern(), Pattern(), Pattern()
        self._outlying = Pattern(), Pattern(least=3, share=0.5), Pattern(least=2, share=0.5)
        self._faulty = Pattern(), Pattern(least=3, share=0.5)

    def see(
        self, opening: Published[records.GlobalModel], models: Sequence[Published[records.LocalModel]], place: Place
    ) -> None:
        """Models that are missing or unusable are other levels' business."""
        if (base := self._load(opening)) is None:
            return
        updates, trace = [], faults.Tracer(self._task.model.tensors, base)
        with np.errstate(all="ignore"):
            for model in models:
                if (local := self._load(model)) is not None:
                    length = float(np.linalg.norm(sketch := self._sketch(step := local - base)))
                    if np.isfinite(length):
                        updates.append(_Update(model.record, place.at(model.block), sketch, length, trace(step)))
            rounding = 2 * float(np.finfo(base.dtype).eps * np.linalg.norm(self._sketch(base)))
        for update in updates:
            self._see_age(update, rounding)
        if updates:
            self._see_lengths(updates)
        if len(updates) >= faults.LEAST_CLIENTS:
            self._see_faults(updates, place)
        if len(moved := [update for update in updates if update.length]) > 1:
            self._see_copies(moved)
            self._see_directions(moved)

    def conclude(self) -> None:
        for place, client, message in self._empty.found():
            place.suspect("empty-update", client, message)
        for place, client, message in self._copied.found():
            place.suspect("copied-update", client, message)
        for place, client, message in self._stale.found():
            place.suspect("stale-update", client, message)
        outlying = {found[1]: found for pattern in reversed(self._outlying) for found in pattern.found()}
        for place, client, message in outlying.values():
            place.suspect("outlying-update", client, message)
        plainer = [*outlying.values(), *self._empty.found(), *self._stale.found()]
        faulty = {found[1]: found for pattern in self._faulty for found in pattern.found()}
        for place, client, _ in plainer:
            if client in faulty and (place.round_id or 0) <= (faulty[client][0].round_id or 0):
                del faulty[client]
        for place, client, message in faulty.values():
            place.suspect("faulty-update", client, message)

    def _load(
        self, model: Published[records.GlobalModel] | Published[records.LocalModel]
    ) -> NDArray[np.floating] | None:
        tensors = self._task.model.tensors
        if model.file and model.record.size <= self._task.max_model_size and not all(t.buffer for t in tensors):
            with suppress(UnusableModel):
                return flatten(load_weights(model.file, tensors), tensors)
        return None

    def _see_age(self, update: _Update, rounding: float) -> None:
        record, client, evidence = update.record, update.record.node_id, None
        sha256, base, sketch = self._last.get(client, ("", record.base_sha256, update.sketch))
        if base != record.base_sha256 and update.length > 1000 * rounding:
            if sha256 == record.sha256:
                evidence = f"{client} sent its last model again, though the global one had changed"
            elif (gap := float(np.linalg.norm(update.sketch - sketch))) <= rounding:
                evidence = f"{client} sent its last update again, to within {gap / update.length:.1g} of its length"
        self._stale.see(client, update.place, evidence)
        self._last[client] = record.sha256, record.base_sha256, update.sketch

    def _see_lengths(self, updates: list[_Update]) -> None:
        """An honest length grows with the sample count, but at most in proportion, so either end is allowed."""
        usual = float(np.median([update.length for update in updates]))
        usual_samples = max(1.0, float(np.median([update.record.num_samples for update in updates])))
        usual_loss = float(np.median([update.record.training_loss or 0 for update in updates]))
        has_peers = len(updates) >= _LEAST_CLIENTS and usual > 0
        for update in updates:
            client, size, loss = (
                update.record.node_id,
                update.record.num_samples / usual_samples,
                update.record.training_loss,
            )
            length = f"the update of {client} has a length of {update.length:.3g}, and the median is {usual:.3g}"
            is_short = update.length <= (_EMPTY * usual * min(1, size) if has_peers else 0)
            # A client that has nothing left to learn has little to send.
            self._empty.see(
                client, update.place, length if is_short and (loss is None or loss > usual_loss / 10) else None
            )
            if has_peers:
                for pattern, factor in zip(self._outlying, (_VERY_LONG, _LONG), strict=False):
                    pattern.see(client, update.place, length if update.length > factor * usual * max(1, size) else None)

    def _see_faults(self, updates: list[_Update], place: Place) -> None:
        verdicts = faults.judge([u.trace for u in updates], [u.record.num_samples for u in updates])
        for update, verdict in zip(updates, verdicts, strict=True):
            client = update.record.node_id
            evidence = f"localisation gives {client} a score of {verdict.score:.1f}, as {verdict.reason}"
            for pattern, bound in zip(self._faulty, (_PLAIN_FAULT, 1), strict=True):
                pattern.see(client, update.place, evidence if verdict.score > bound else None)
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

    def _see_directions(self, updates: list[_Update]) -> None:
        if len(updates) <= _LEAST_CLIENTS:
            return
        units, peers = np.stack([u.sketch / u.length for u in updates]), min(len(updates), _PEERS)
        cosines = units @ units[:peers].T
        np.fill_diagonal(cosines, np.nan)
        own = np.nanmedian(cosines, axis=1)
        if (agreement := float(np.median(own))) >= _AGREEMENT:
            for update, cosine in zip(updates, own, strict=True):
                client = update.record.node_id
                evidence = f"the update of {client} meets the others at a cosine of {cosine:.2f}, not {agreement:.2f}"
                self._outlying[2].see(client, update.place, evidence if cosine < -agreement / 2 else None)
