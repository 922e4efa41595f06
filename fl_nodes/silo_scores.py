"""How the silos' scores of a global model become one. The server, the silos and the audit all run this code.

Each silo gives a term for each figure: its value times its held-out rows, as a whole number. The terms are added up.
"""

import math
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal

from fedwitness.chaincode import records

from .algorithms.secure import small_sums
from .algorithms.secure.primitives import KeyPair
from .data.notes import counted
from .round_rules import met_stop_rule, publishable

# The figures that are means over rows once they are transformed, so the result is that of all rows together.
_Transform = Callable[[float], float]
_POOLED: dict[str, tuple[_Transform, _Transform]] = {
    **dict.fromkeys(("loss", "accuracy", "exact_match", "mae"), (float, float)),
    "rmse": (lambda value: value * value, math.sqrt),
    "perplexity": (math.log, math.exp),
}
_BY_TARGETS = {
    "classes": ("accuracy", "auc"),
    "labels": ("accuracy", "exact_match", "auc"),
    "numbers": ("rmse", "mae"),
    "tokens": ("accuracy", "perplexity"),
}
# Fractions of small counts. A fine sum of a few of them could be solved for its terms, so a masked one is rounded.
_SHARES = ("accuracy", "exact_match", "auc", "f1", "sensitivity", "specificity")
_STEPS_IN_A_ROW = 10
_UNIT = _STEPS_IN_A_ROW * 2**192  # Fine enough for the square of an error of 1e-25.
_WIDTH = 48
# A silo that lacks a figure masks a random term below this. Nobody can then read that sum, or tell who spoilt it.
_SPOILING = 2**365


def metrics_of(task: records.Task) -> list[str]:
    """Return the metrics that each silo reports."""
    return list(dict.fromkeys(["loss", *_BY_TARGETS[task.targets], task.metric]))


def figure_name(metric: str) -> str:
    """Name a metric's figure. One that cannot be pooled, such as AUC, is only a mean of the silos' own values."""
    return metric if metric in _POOLED else f"mean_{metric}"


def score_name(task: records.Task) -> str:
    """Name the figure that the task goes by, wherever its models are scored."""
    return figure_name(task.metric) if task.score_every else task.metric


def figure_of(score: records.SiloScore | None, metric: str) -> float | None:
    return score.figures.get(figure_name(metric)) if score else None


def stop_reason(task: records.Task, score: records.SiloScore | None) -> Literal["accuracy", "score"] | None:
    """Return the stop rule that this score meets, if any."""
    return met_stop_rule(task, figure_of(score, "accuracy"), figure_of(score, task.metric))


def kept_score(opening: records.GlobalModel, sha256: str) -> records.SiloScore | None:
    """Return the score that the round's model has already, if the round left it unchanged."""
    return opening.silo_score if sha256 == opening.sha256 else None


def silos_to_ask(
    task: records.Task, opening: records.GlobalModel, sha256: str, usable: Iterable[Any]
) -> dict[str, int]:
    """Return who must be asked to score the model that a round gave, with their rows. It may be nobody.

    `usable` are the answers of the clients whose updates reached the server and fitted the task.
    """
    round_id, every = opening.round_id, task.score_every
    if not every or (round_id % every and round_id != task.rounds) or kept_score(opening, sha256):
        return {}
    rows = {answer.node_id: answer.held_out for answer in usable if answer.held_out}
    return {silo: rows[silo] for silo in records.in_node_order(rows)} if len(rows) >= fewest_silos(task) else {}


def fewest_silos(task: records.Task) -> int:
    return task.secure.min_clients if task.secure else 1


def masked_figures(
    figures: Mapping[str, float | None], rows: int, own: KeyPair, keys: Collection[str], request_tx_id: str
) -> dict[str, str]:
    """Mask a silo's figures for the sum among the holders of `keys`."""
    masked = {}
    for metric, value in figures.items():
        if (term := _term(metric, value, rows)) is None:
            term = secrets.randbelow(2 * _SPOILING) - _SPOILING
        elif metric in _SHARES:
            term = round(Fraction(term, step := _UNIT // _STEPS_IN_A_ROW)) * step
        masked[metric] = small_sums.masked([term], _WIDTH, own.public, keys, own.agree, "score", request_tx_id, metric)
    return masked


def combine(
    task: records.Task, rows: Mapping[str, int], replies: Mapping[str, records.ScoreReply]
) -> records.SiloScore:
    """Return the score that the replies give. `rows` has the held-out rows of each silo that was asked."""
    total, figures = sum(rows.values()), {}
    if all(silo in replies and not replies[silo].refusal for silo in rows):
        for metric in metrics_of(task):
            summed = _sum(metric, [(replies[silo], count) for silo, count in rows.items()], task.secure is not None)
            figures[figure_name(metric)] = None if summed is None else _figure(metric, summed / (total * _UNIT))
    return records.SiloScore(silos=len(rows), rows=total, figures=figures)


def describe(score: records.SiloScore) -> str:
    """Say where a score was measured."""
    return measured_on(score.rows, score.silos)


def measured_on(rows: int, silos: int) -> str:
    return f"on {counted(rows, 'held-out row')} of {counted(silos, 'silo')}"


def _term(metric: str, value: float | None, rows: int) -> int | None:
    if (value := publishable(value)) is None or not _is_possible(metric, value):
        return None
    return round(Fraction(_POOLED[metric][0](value) if metric in _POOLED else value) * rows * _UNIT)


def _sum(metric: str, replies: list[tuple[records.ScoreReply, int]], is_masked: bool) -> int | None:
    if is_masked:
        words = [reply.masked[metric] for reply, _ in replies if metric in reply.masked]
        return small_sums.total(words, _WIDTH, 1)[0] if len(words) == len(replies) else None
    terms = [_term(metric, reply.figures.get(metric), rows) for reply, rows in replies]
    return None if None in terms else sum(filter(None, terms))


def _figure(metric: str, mean: float) -> float | None:
    try:
        value = publishable(_POOLED[metric][1](mean) if metric in _POOLED else mean)
    except (ValueError, OverflowError):
        return None
    return value if value is not None and _is_possible(metric, value) else None


def _is_possible(metric: str, value: float) -> bool:
    if metric in _SHARES:
        return 0 <= value <= 1
    return value > 0 if metric == "perplexity" else value >= 0 or metric not in ("rmse", "mae")
