"""Scores each update of one round against the others.

Training on right labels drives the classes' rows of the output layer apart, and wrong labels pull them together. That
is the first signal, and an update's length the second. Honest training imitates both in four ways:

- Near convergence most updates are tiny, and one hard sample gives an update any direction and many times their
  length. So sizes are measured against the first round's, when every client had much to learn.
- A client that makes no error has a separation near 1. That says nothing against one that makes a few.
- A separation is an average over the directions between classes. Two classes have one, along which an unequal
  prevalence pushes too, so the fewer the classes, the further an honest client strays.
- A last batch of a few samples takes one long, noisy step.

Where the targets are not classes there is no separation, and only the sizes of the update and the buffers count.

SCAFFOLD subtracts from a client's gradient the one that it had when it last took part. If that was long ago, or never,
an honest update may point anywhere, and be far longer than those of the clients that the round before included.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedwitness.chaincode.records import Task, Tensor

from ..weights import Weights, is_float
from .base import Vector
from .claims import Claim, last_batch, median_claim, noise_of_dp_sgd, noise_of_few
from .geometry import norm
from .traces import Trace, Tracer, median_and_deviation, rounding_error

LEAST_CLIENTS = 3
MAX_SCORE = 100.0
# An update of which rounding leaves fewer values says little: a tenth of it may vanish, and two may agree by chance.
LEAST_MOVED = 100
# In median lengths: the longest update that is allowed to a client whose claims excuse nothing.
LONGEST = 3.0

# The most separation that is expected of a client, whatever the median.
_EXPECTED = 0.45
# A step of this share of the usual one counts in full, and a longer one up to this many times.
_FULL_STEP, _MOST_STEPS = 0.7, 3.0
# How far a separation may fall short: so many deviations, but no more than the cap, which is wider for a few clients.
_DEVIATIONS, _CAP, _CAP_OF_FEW = 4.0, 0.45, 2.4
# The least deviation, and what is added for a round of n, over n. A few clients may agree by chance.
_LEAST_DEVIATION, _FEW_CLIENTS = 0.02, 0.35
# How far an honest client's separation strays with two classes; and in a narrow layer, over the root of its size.
_STRAY, _NARROW = 1.15, 3.5
# Unlike clients stray further: by this factor on the deviation of the lengths' logarithms, which has this cap.
_STRAY_OF_UNLIKE, _MOST_UNLIKE = 1.1, 0.4
# This share of the straying is enough to accuse, if the client's accuracy has lost this share of the usual lead.
_ADMITTED, _LOST_LEAD = 0.45, 0.75
# The logarithm of a length may lie so many deviations above the median, within these bounds.
_LENGTH_DEVIATIONS, _LONG = 5.0, (math.log(1.8), math.log(LONGEST))
# A long update is also this many times the first round's median, and a short one this share of its own round's.
_LONG_AT_FIRST, _SHORT = 2.5, 0.1
# Buffers may be this many times the median's size. A site with other inputs has other statistics, but not by so much.
_LARGE_BUFFERS = 30.0
# The cosine at which a round agrees, and the share of it, with the other sign, at which a client opposes it.
_AGREEMENT, _OPPOSED = 0.3, 0.7
# The share of the first round's step at which a round still learns, and the most loss that is like the median's.
_LEARNING, _SAME_LOSS = 0.5, 1.2
# A heading is compared with this many others.
_PEERS = 100
# The loss of a model that has learnt nothing: on standardised numbers, on yes-or-no labels, and over 50,000 tokens.
_UNTRAINED_LOSS = {"numbers": 1.0, "labels": math.log(2), "tokens": math.log(50_000)}


@dataclass(frozen=True)
class Scale:
    """A round's median length, and its median step in the output layer."""

    length: float
    step: float
    #: Under a schedule, the rate that the clients trained with.
    learning_rate: float | None = None

    @classmethod
    def of(cls, traces: Sequence[Trace]) -> "Scale":
        return cls(*np.median([(min(trace.length, 1e300), trace.step) for trace in traces], axis=0).tolist())

    def times(self, factor: float) -> "Scale":
        return replace(self, length=factor * self.length, step=factor * self.step)


@dataclass(frozen=True)
class Verdict:
    """How one update was judged. `score` is its worse signal's distance from the usual, over what is allowed."""

    score: float
    reason: str
    signal: str = ""

    @property
    def is_faulty(self) -> bool:
        return self.score > 1


class Judge:
    """Judges one round. `origin` is its global model as a vector. Without a `task`, the model is a classifier."""

    def __init__(
        self, tensors: Sequence[Tensor], origin: Vector, task: Task | None = None, allows_for_rounding: bool = True
    ) -> None:
        self._rounding = rounding_error(tensors, origin) if allows_for_rounding else 0.0
        self.task = task
        self._targets = task.targets if task else "classes"
        self.trace = Tracer(tensors, origin, has_classes=self._targets == "classes", rounding=self._rounding)
        self._has_batch_norm = any(tensor.nonnegative for tensor in tensors)
        self._buffers = [t.name for t in tensors if t.buffer and not t.frozen_sha256 and is_float(t.dtype)]

    @property
    def untrained_loss(self) -> float:
        """The loss of a model that has learnt nothing."""
        return _UNTRAINED_LOSS.get(self._targets) or math.log(max(2, self.trace.outputs))

    def trace_with_buffers(self, update: Vector, model: Weights) -> Trace:
        """Trace an update, and add the size of its model's buffers."""
        with np.errstate(over="ignore"):
            return replace(self.trace(update), buffers=math.hypot(*(norm(model[name]) for name in self._buffers)))

    def verdicts(self, traces: Sequence[Trace], claims: Sequence[Claim], first: Scale | None) -> list[Verdict]:
        """Judge at least `LEAST_CLIENTS` updates, of which most must be sound. `first` is None in the first round."""
        now, samples = Scale.of(traces), np.maximum([claim.samples for claim in claims], 1.0)
        sizes, verdicts = samples / np.median(samples), []
        has_directions = _usually_moved(traces) >= LEAST_MOVED and not has_gradient_noise(self.task)
        comparable = _comparable(claims) if has_directions else [False] * len(traces)
        traces = [
            t if ok else replace(t, separation=None, heading=None) for t, ok in zip(traces, comparable, strict=True)
        ]
        partings = self._by_separation(traces, claims, sizes, now.step, max(now.step, (first or now).step))
        if first and now.step >= _LEARNING * first.step:
            partings = [max(pair, key=_score) for pair in zip(partings, _by_heading(traces, claims, now), strict=True)]
        lengths = self._by_length(traces, claims, sizes, first, comparable)
        for parting, *of_size in zip(partings, lengths, _by_buffers(traces, sizes), strict=True):
            length = max(of_size, key=_score)
            worse, other = sorted([parting, length], key=_score, reverse=True)
            reason = f"{worse.reason}; {other.reason}" if other.is_faulty else worse.reason
            signal = length.signal if length.is_faulty else worse.signal
            verdicts.append(Verdict(min(max(0.0, worse.score), MAX_SCORE), reason, signal))
        return verdicts

    def _by_separation(
        self, traces: Sequence[Trace], claims: Sequence[Claim], sizes: Vector, median_step: float, usual_step: float
    ) -> list[Verdict]:
        """Judge how far each update's separation falls short of the round's. `sizes` are relative sample counts."""
        values = [trace.separation for trace in traces if trace.separation is not None]
        nothing = Verdict(-math.inf, "")
        if len(values) < LEAST_CLIENTS or not usual_step:
            return [nothing] * len(traces)
        median, deviation = median_and_deviation(values)
        spread = _DEVIATIONS * math.hypot(deviation, _LEAST_DEVIATION, _FEW_CLIENTS / len(values))
        allowed = min(spread, max(_CAP, _CAP_OF_FEW / len(values)))
        full_step, classes = _FULL_STEP * usual_step, max(2, self.trace.outputs)
        # If most clients pull the classes together, it is the global model that is at fault.
        most_steps = _MOST_STEPS if median > 0 else 1
        expected = min(median, _EXPECTED) * min(1, median_step / full_step)
        unlikeness = min(median_and_deviation(_log_lengths(traces))[1], _MOST_UNLIKE)
        stray = math.hypot(_STRAY / (classes - 1), _STRAY_OF_UNLIKE * unlikeness)
        stray = max(stray, _NARROW / math.sqrt((classes - 1) * self.trace.inputs))
        batch_size = median_claim([claim.batch_size for claim in claims])
        accuracy = median_claim([claim.accuracy for claim in claims])

        def verdict(value: float, step: float, claim: Claim, size: float) -> Verdict:
            effect = value * min(most_steps, step / full_step / max(1, size)) if value < 0 else value
            noise = last_batch(claim.samples, batch_size) / last_batch(round(claim.samples / size), batch_size)
            due = min(expected, expected * min(1, math.sqrt(size)) / max(1, noise))
            harm = (due - effect) / stray
            does = "pulls the classes together" if value < 0 else "parts the classes"
            reason = f"it {does}: {value:+.2f}, against a median of {median:+.2f}"
            if harm <= 1 and accuracy is not None and claim.accuracy is not None:
                lost = accuracy - claim.accuracy - 1 / math.sqrt(max(1, claim.samples))
                pull = (min(due, 0) - effect) / (_ADMITTED * stray)
                if (admitted := min(pull, lost / max(accuracy - 1 / classes, 0.2) / _LOST_LEAD)) > max(harm, 0):
                    harm = admitted
                    reason += f", and it fits {claim.accuracy:.0%} of its own labels, against {accuracy:.0%}"
            return Verdict(float(min(harm, (median - value) / allowed)), reason, "separation")

        return [
            nothing if trace.separation is None else verdict(trace.separation, trace.step / excuse, claim, size)
            for trace, claim, size, excuse in zip(traces, claims, sizes, noise_of_few(claims), strict=True)
        ]

    def _by_length(
        self,
        traces: Sequence[Trace],
        claims: Sequence[Claim],
        sizes: Vector,
        first: Scale | None,
        comparable: Sequence[bool],
    ) -> list[Verdict]:
        """Judge each update's length.

        An honest length grows with the sample count, at most in proportion and perhaps not at all, so both are allowed.
        Each client's length is scaled by its own count before the median is taken, so one false count moves no bound.
        An update that is not `comparable` with the median is short only if it is empty.
        """
        lengths = _log_lengths([replace(trace, length=self._before_rounding(trace.length)) for trace in traces])
        (median, deviation), moved = median_and_deviation(lengths), _usually_moved(traces)
        first_length = self._before_rounding(first.length) if first else 0.0
        at_first = math.log(_LONG_AT_FIRST * first_length) - median if first_length else -math.inf
        median_as_sent = float(np.median(_log_lengths(traces)))
        for_usual, verdicts = float(np.clip(_LENGTH_DEVIATIONS * deviation, *_LONG)), []
        batch_size = median_claim([claim.batch_size for claim in claims])
        loss = median_claim([claim.loss for claim in claims])
        lengths, sizes = lengths - median, np.log(sizes)
        usual = {
            size: (np.median(lengths + np.minimum(size - sizes, 0)), np.median(lengths + np.maximum(size - sizes, 0)))
            for size in set(sizes)
        }
        errors, noises = np.log(self._relative_errors(claims)), np.log(noise_of_few(claims))
        if has_gradient_noise(self.task):  # Poisson sampling leaves no short last batch.
            noises, batch_size = np.log(noise_of_dp_sgd(claims)), None
        for trace, claim, length, size, error, noise, is_comparable in zip(
            traces, claims, lengths, sizes, errors, noises, comparable, strict=True
        ):
            least, most = usual[size][0] + min(error, 0), usual[size][1] + max(error, 0) + noise
            excess = length - most - math.log(last_batch(claim.samples, batch_size, self._has_batch_norm))
            long = min(excess / (_LONG[1] if size else for_usual), 1 + (excess - at_first) / _LONG[0])
            may_be_short = (first and claim.has_converged(loss)) or (trace.length and not is_comparable)
            short = 0 if may_be_short else (length - least) / math.log(_SHORT)
            if moved * min(1, math.exp(size)) < LEAST_MOVED:
                short = 0
            if moved < LEAST_MOVED and trace.length < self._rounding:
                long = 0
            reason = _describe_length(trace, _log_lengths([trace])[0] - median_as_sent)
            verdicts.append(Verdict(float(max(long, short)), reason, "long" if long > short else "short"))
        return verdicts

    def _before_rounding(self, length: float) -> float:
        """Estimate the length that an update had before its model was rounded.

        A step below the rounding error moves only the weights near zero. Their number is in proportion to the step,
        so the length that is left goes with the step to the power 3/2.
        """
        return self._rounding * math.pow(length / self._rounding, 2 / 3) if length < self._rounding else length

    def _relative_errors(self, claims: Sequence[Claim]) -> Vector:
        """Return each client's error over the median's, under regression, and else 1.

        The gradient of a squared error grows with the error, so a site with unusual targets takes a long step.
        """
        ratios = np.ones(len(claims))
        if self.task and self._targets == "numbers":
            errors = [claim.base_score if self.task.metric in ("rmse", "mae") else None for claim in claims]
            roots = [math.sqrt(claim.loss) if claim.loss and claim.loss > 0 else None for claim in claims]
            for figures in errors, roots:
                if (median := median_claim(figures) or 0) > 0:
                    own = np.clip([(figure or median) / median for figure in figures], 0.1, 1e6)
                    ratios = np.where(np.abs(np.log(own)) > np.abs(np.log(ratios)), own, ratios)
        return ratios


def has_gradient_noise(task: Task | None) -> bool:
    """Whether the clients train by DP-SGD. An update is then mostly noise, and its direction is not judged."""
    return task is not None and any(rule.name == "dp-sgd" for rule in task.defenses)


def _comparable(claims: Sequence[Claim]) -> list[bool]:
    """Return whether each update is like the median one. That takes a current variate, and most others' too."""
    current = [not claim.has_stale_variate for claim in claims]
    return current if 2 * sum(current) > len(claims) else [False] * len(claims)


def _usually_moved(traces: Sequence[Trace]) -> float:
    """Return how many values rounding leaves of the median update. That is infinite for an update of ordinary size."""
    return float(np.median([trace.moved for trace in traces]))


def _score(verdict: Verdict) -> float:
    return verdict.score


def _by_heading(traces: Sequence[Trace], claims: Sequence[Claim], now: Scale) -> list[Verdict]:
    """Find updates that undo what the others agree on. With few classes, a separation cannot show them.

    An honest site of another prevalence opposes the others too, but after the first round its loss is higher.
    """
    verdicts, loss = [Verdict(-math.inf, "")] * len(traces), median_claim([claim.loss for claim in claims])
    headings = {n: trace.heading for n, trace in enumerate(traces) if trace.heading is not None}
    if len(headings) <= LEAST_CLIENTS or not loss:
        return verdicts
    rows = np.stack(list(headings.values()))
    np.fill_diagonal(cosines := rows @ rows[:_PEERS].T, np.nan)
    own = np.nanmedian(cosines, axis=1)
    if (agreement := float(np.median(own))) >= _AGREEMENT:
        for n, cosine in zip(headings, own, strict=True):
            is_alike = now.length / 2 < traces[n].length and (claims[n].loss or 0) < _SAME_LOSS * loss
            if is_alike and (traces[n].separation or 0) < 0:
                reason = f"its update meets the others at a cosine of {cosine:+.2f}, not {agreement:+.2f}"
                verdicts[n] = Verdict(float(-cosine / agreement / _OPPOSED), reason, "separation")
    return verdicts


def _by_buffers(traces: Sequence[Trace], sizes: Vector) -> list[Verdict]:
    """Judge the buffers' size. Inputs are scaled over all sites, so a small site's may lie further out."""
    norms = np.minimum([trace.buffers for trace in traces], 1e100)
    ratios = norms / max(1.0, float(np.median(norms)))
    scores = np.log(np.maximum(ratios * np.minimum(sizes, 1), 1e-300)) / math.log(_LARGE_BUFFERS)
    return [
        Verdict(float(score), f"its buffers are {ratio:.3g} times the median's size", "long")
        for score, ratio in zip(scores, ratios, strict=True)
    ]


def _log_lengths(traces: Sequence[Trace]) -> Vector:
    return np.asarray(np.log(np.clip([trace.length for trace in traces], 1e-300, 1e300)))


def _describe_length(trace: Trace, above_median: float) -> str:
    if not trace.length:
        return "its update is empty"
    if abs(above_median) > math.log(1e100):
        return f"its update has a length of {trace.length:.3g}"
    return f"its update is {math.exp(above_median):.3g} times the median length"
