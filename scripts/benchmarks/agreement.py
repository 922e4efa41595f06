"""Checks that a peer did the work of a plan: it must reach fedwitness's models and scores, but for rounding."""

import math

import numpy as np
from measuring import Failed
from plan import Plan, Results

# Each is a share of the way that fedwitness's model has moved from the first one. After round 1, only the order of the
# server's sum can differ. Later rounds train on from that difference, and so amplify it.
FIRST_ROUND_TOLERANCE, LAST_ROUND_TOLERANCE, CHAOTIC_TOLERANCE = 1e-4, 0.01, 0.1
# All contenders score one model in round 1, in batches whose size may change the last bits of an output.
_FIRST_ROUND_SCORES = 0.002


def check(plan: Plan, results: Results, *, is_chaotic: bool = False) -> list[float]:
    """Return the model's distance from fedwitness's after the first round and the last, or raise `Failed`."""
    expected = plan.expected
    ours, theirs = ([(scores.round, scores.client) for scores in each.clients()] for each in (expected, results))
    if ours != theirs:
        round_id, client = min(set(ours) ^ set(theirs) or {turn for turn in theirs if theirs.count(turn) > 1})
        raise Failed(f"the cohorts of round {round_id} differ in client {client}")
    distances = [distance(expected, results, round_id) for round_id in expected.kept_rounds]
    tolerances = FIRST_ROUND_TOLERANCE, CHAOTIC_TOLERANCE if is_chaotic else LAST_ROUND_TOLERANCE
    for round_id, found, tolerance in zip(expected.kept_rounds, distances, tolerances, strict=True):
        if not found <= tolerance:
            raise Failed(
                f"the model of round {round_id} is {found:.1e} from fedwitness's, and the limit is {tolerance}"
            )
    for what, own, other in zip(("clients'", "server's"), _first_scores(expected), _first_scores(results), strict=True):
        if not np.allclose(own, other, rtol=0, atol=_FIRST_ROUND_SCORES):
            raise Failed(f"the {what} scores of round 1 differ from fedwitness's: {other} and {own}")
    return distances


def distance(expected: Results, results: Results, round_id: int) -> float:
    """Return how far apart two models are, as a share of how far the expected one has moved since round 0."""
    ours = expected.model(round_id)

    def way_to(other: list[np.ndarray]) -> float:
        # Whole numbers are BatchNorm's counts of its steps.
        pairs = ((own, values) for own, values in zip(ours, other, strict=True) if own.dtype.kind == "f")
        return math.sqrt(sum(np.square(own - values).sum(dtype=np.float64) for own, values in pairs))

    return way_to(results.model(round_id)) / way_to(expected.model(0))


def _first_scores(results: Results) -> tuple[np.ndarray, np.ndarray]:
    clients = [scores[2:] for scores in results.clients() if scores.round == 1]
    return np.mean(clients, axis=0), np.array(results.server_scores()[0])
