"""Unmasks a group's sum, and reads the mean update, buffers and figures from it. Anyone with the ledger can."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records

from ...history import PhaseStep, Round, Signed
from ...weights import Weights, blocks, first_non_finite, is_float, unflatten
from .encoding import FIGURES, SCALE, WIDE_LIMIT, Layout, figure_unit, shared_figures
from .primitives import Words, add_masks, encrypt
from .steps import group_name, last_step, replies_of, result_of

#: The labels under which a group's sum is filtered before any rule sees it.
IMPOSSIBLE, TOO_LONG = "impossible-sum", "max-norm"

# (digest, its maker, the tensors that it must hold) -> the file's arrays
Load = Callable[[str, str, Sequence[records.Tensor]], Weights]


class GroupSum:
    """The sum of a group whose result has seeds. It reads the sum's file only when it is asked for a value."""

    def __init__(
        self, layout: Layout, keys: Mapping[str, Signed[records.MaskKey]], steps: Sequence[PhaseStep], load: Load
    ) -> None:
        roster, summed, result = (
            last_step(steps, records.RosterRequest),
            last_step(steps, records.SumRequest),
            result_of(steps),
        )
        assert roster and summed and result and isinstance(summed.request.record, records.SumRequest)
        self.request: records.SumRequest = summed.request.record
        self.name, self.clients = group_name(result.group), result.clients
        self._layout, self._load, self._seeds = layout, load, result.seeds
        self._confirms = replies_of(summed, records.Confirm)
        self._roster = [keys[client].record for client in roster.request.record.clients]
        summed_keys = [keys[client].record for client in self.clients]
        self.num_samples = sum(key.num_samples for key in summed_keys)
        # The clients scaled by their share of the roster, of which some may have dropped out.
        self._rescale = layout.weight(self._roster) / layout.weight(summed_keys)
        #: The most by which rounding can have moved one value of `update()`.
        self.rounding_error = len(self.clients) * layout.terms.clip / (2 * SCALE) * self._rescale

    @cached_property
    def integers(self) -> Words:
        """The sum of the clients' quantised vectors."""
        wide, request = self._layout.wide, self.request
        total = self._load(request.sha256, request.node_id, self._layout.sum_tensors)["sum"].view(np.uint64)
        words = total.astype("<u4")
        words[: 2 * wide].view("<u8")[:] = total[: 2 * wide : 2] + (total[1 : 2 * wide : 2] << np.uint64(32))
        add_masks(words, wide, self._inverse_masks())
        return words

    def update(self) -> NDArray[np.float64]:
        """Return the weighted mean of the clients' updates."""
        return self._trained.astype(np.float64) * (self._layout.terms.clip / SCALE * self._rescale)

    def buffers(self, base: Weights) -> Weights:
        """Return the weighted mean of the clients' buffers."""
        with np.errstate(over="ignore", invalid="ignore"):
            values = unflatten(self._buffer_values(base), self._layout.buffers, buffers=True)
        # A variance of 0 can come out just below it.
        return values | {t.name: np.asarray(np.abs(values[t.name])) for t in self._layout.buffers if t.nonnegative}

    def figure_totals(self) -> dict[str, float]:
        """Return each figure that was summed, times the samples."""
        return {
            name: int(self._wide[FIGURES.index(name)]) / figure_unit(name, self._roster)
            for name in shared_figures(self._roster)
        }

    def fault(self, base: Weights) -> str | None:
        """Return `IMPOSSIBLE` if honest clients could not have made this sum, or `TOO_LONG`, or None."""
        terms, trained, slack = self._layout.terms, self._trained, len(self.clients)
        largest = max(int(trained.max(initial=0)), -int(trained.min(initial=0)))
        if largest > SCALE / self._rescale + slack or not self._has_possible_buffers(base):
            return IMPOSSIBLE
        if terms.max_norm is None:
            return None
        squares = 0  # In integers, so that every CPU decides alike.
        for block in blocks(len(trained)):
            high, low = np.divmod(np.square(trained[block], dtype=np.int64), 2**31)
            squares += (int(high.sum()) << 31) + int(low.sum())
        length = math.isqrt(squares) * terms.clip / SCALE * self._rescale
        return TOO_LONG if length > terms.max_norm else None

    @property
    def _trained(self) -> NDArray[np.int32]:
        return self.integers[2 * self._layout.wide :].view("<i4")

    @property
    def _wide(self) -> NDArray[np.int64]:
        return self.integers[: 2 * self._layout.wide].view("<i8")

    def _buffer_values(self, base: Weights) -> NDArray[np.float64]:
        return self._layout.buffer_values(base) + self._wide[len(FIGURES) :] * (self._rescale / SCALE)

    def _has_possible_buffers(self, base: Weights) -> bool:
        values, before, start = self._buffer_values(base), self._layout.buffer_values(base), 0
        slack = len(self.clients) * self._rescale / SCALE + 1e-12 * np.abs(before)
        if (np.abs(values - before) > WIDE_LIMIT + 1).any():
            return False
        for tensor in self._layout.buffers:
            part = slice(start, start := start + math.prod(tensor.shape))
            low, high = _range_of(tensor)
            if (values[part] + slack[part] < low).any() or (values[part] - slack[part] > high).any():
                return False
        return not first_non_finite(self.buffers(base))

    def _inverse_masks(self) -> Iterator[tuple[bytes, bool]]:
        places = {key.node_id: place for place, key in enumerate(self._roster)}
        for client in self.clients:
            yield (seed := bytes.fromhex(self._seeds[client])), False
            sealed = self._confirms[client].sealed if client in self._confirms else {}
            for other in self.request.excluded.keys() & sealed.keys():
                yield encrypt(bytes.fromhex(sealed[other]), seed, "sealed", other), places[client] > places[other]


def open_sums(task: records.Task, round: Round, load: Load) -> list[GroupSum]:
    """Return the sums that a round's results have opened, in the order of their groups."""
    layout, groups = Layout(task), (round.steps[group] for group in sorted(round.steps))
    return [GroupSum(layout, round.keys, steps, load) for steps in groups if (end := result_of(steps)) and end.seeds]


def mean_figures(sums: Sequence[GroupSum]) -> dict[str, Any]:
    """Return what a global record says of the clients in these sums: their samples, and their figures' means."""
    summary: dict[str, Any] = {"num_samples": sum(one.num_samples for one in sums)}
    totals = [(one.figure_totals(), one.num_samples) for one in sums]
    for name in FIGURES:
        given = [(figures[name], samples) for figures, samples in totals if name in figures]
        mean = math.fsum(total for total, _ in given) / sum(samples for _, samples in given) if given else None
        low, high = (-WIDE_LIMIT, WIDE_LIMIT) if name == "training_loss" else (0, 1)
        summary[name] = mean if mean is None or low <= mean <= high else None  # Else a client has sent nonsense.
    return summary


def _range_of(tensor: records.Tensor) -> tuple[float, float]:
    if is_float(tensor.dtype):
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if tensor.dtype == "bool" else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
    return (0 if tensor.nonnegative else low), high
