"""AUC, F1, sensitivity and specificity of yes-or-no decisions, exact and in bounded memory."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from .base import Array, Predictions

DIRECTIONS = dict.fromkeys(("auc", "f1", "sensitivity", "specificity"), True)


class Decisions(NamedTuple):
    """Each array is (samples, questions). A question is one class against the rest, or one label."""

    #: Higher means more likely positive.
    scores: Array
    predicted: Array
    actual: Array


def detection_metrics(predictions: Predictions, decide: Callable[[Array, Array], Decisions]) -> dict[str, float | None]:
    """Return each metric's mean over the questions for which it is defined. All are None if a score is NaN."""
    samples, flagged, questions, scores, are_found = 0, np.zeros(1, np.int64), [], [], []
    for outputs, y in predictions.blocks():
        block = decide(outputs, y)
        if np.isnan(block.scores).any():
            return dict.fromkeys(DIRECTIONS)
        samples, width = samples + len(y), block.scores.shape[1]
        places = np.flatnonzero(block.actual)
        questions.append(places % width)
        scores.append(block.scores.ravel()[places])
        flagged = flagged + np.bincount(np.flatnonzero(block.predicted) % width, minlength=width)
        are_found.append(block.predicted.ravel()[places])

    # Only the positives' scores are kept. A second pass ranks each block's negatives against them.
    question, score = np.concatenate(questions), np.concatenate(scores)
    positives = np.bincount(question, minlength=width)
    negatives, hits = samples - positives, np.bincount(question[np.concatenate(are_found)], minlength=width)
    by_question = np.split(score[np.argsort(question)], np.cumsum(positives)[:-1])
    again = [block] if len(scores) == 1 else (decide(outputs, y) for outputs, y in predictions.blocks())
    return {
        "auc": _mean_ratio(_ordered_pairs(list(map(np.sort, by_question)), again), positives * negatives),
        "f1": _mean_ratio(2 * hits, positives + flagged),
        "sensitivity": _mean_ratio(hits, positives),
        "specificity": _mean_ratio(negatives - (flagged - hits), negatives),
    }


def _ordered_pairs(positives: list[Array], blocks: Iterable[Decisions]) -> Array:
    """Count for each question the (positive, negative) pairs in which the positive scores higher. A tie is half."""
    doubled = np.zeros(len(positives), np.int64)
    present = [question for question, scores in enumerate(positives) if len(scores)]
    for block in blocks:
        negatives = np.ascontiguousarray(np.where(block.actual, np.nan, block.scores).T)
        negatives.sort()  # NaN goes last, above any score.
        for question in present:
            row, scores = negatives[question], positives[question]
            doubled[question] += (row.searchsorted(scores, "left") + row.searchsorted(scores, "right")).sum()
    return doubled / 2


def _mean_ratio(numerators: Array, denominators: Array) -> float | None:
    is_defined = denominators > 0
    return float((numerators[is_defined] / denominators[is_defined]).mean()) if is_defined.any() else None
