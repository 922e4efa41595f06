from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.weights import Weights

from .base import PrivacyAttack, PrivacyScore, RealData
from .matching import unit_rows
from .observation import Observation, ObservedRound, Update

# (client, round) -> the estimate of its update, or None
Estimator = Callable[[str, int], Weights | None]


@dataclass(frozen=True)
class SumDifference(PrivacyAttack):
    """Estimates a client's update from two rounds' sums, one with the client and one with only the same others.

    It is exact as far as the others' updates repeat. An observer that holds the update itself just takes that.
    One that does not know who took part guesses which adjacent round lacks the client.

    Source: So et al., "Securing Secure Aggregation: Mitigating Multi-Round Privacy Leakage in Federated
    Learning", 2023.
    """

    needs_real_updates = True
    metric = "mean cosine between a client's estimated and real update"
    control = "the same with the round's mean update as the estimate"

    def infer(self, observation: Observation) -> Estimator:
        """Return a function that estimates a client's update in a round."""
        return partial(_estimate, observation)

    def score(self, guess: Estimator, truth: RealData) -> PrivacyScore:
        cosines = []
        for client, number, weights in _exposed(truth):
            real = truth.update(client, number)
            mean = sum(weight * _vector(truth.averaged_update(c, number), real) for c, weight in weights.items())
            estimate = guess(client, number)
            rows = unit_rows(np.array([_vector(real, real), _vector(estimate, real) if estimate else 0 * mean, mean]))
            cosines.append(rows[1:] @ rows[0])
        if not cosines:
            return PrivacyScore(None, None, "No two rounds' sums differ by exactly one victim.")
        value, control = np.mean(cosines, axis=0).tolist()
        return PrivacyScore(value, control, f"Pairs of sums that differ by one victim: {len(cosines):,}.")


def _estimate(observation: Observation, client: str, number: int) -> Weights | None:
    own = next((one for one in observation.rounds if one.number == number), None)
    if own is None or (with_client := own.closest_update(client)) is None:
        return None
    if not with_client.weights:
        return _estimate_without_names(observation, own, with_client)
    others = with_client.weights.keys() - {client}
    pairs = [(one, u) for one in observation.rounds for u in one.updates if others and u.weights.keys() == others]
    if not pairs:
        return with_client.change()
    other, without = min(pairs, key=lambda pair: abs(pair[0].number - number))
    share = with_client.weights[client] / sum(with_client.weights.values())
    return _subtract(own, with_client, other, without, share)


def _estimate_without_names(observation: Observation, own: ObservedRound, with_client: Update) -> Weights:
    """Assume that clients weigh the same, and that the adjacent round whose step differs most lacks the client."""
    change = with_client.change()
    pairs = [(one, u) for one in observation.rounds if abs(one.number - own.number) == 1 for u in one.updates]
    if not pairs:
        return change
    steps = unit_rows(np.array([_vector(update.change(), change) for _, update in pairs]))
    other, without = pairs[int(np.argmin(steps @ _vector(change, change)))]
    return _subtract(own, with_client, other, without, 1 / observation.clients_per_round)


def _subtract(own: ObservedRound, with_client: Update, other: ObservedRound, without: Update, share: float) -> Weights:
    """Return the update that has this share of `with_client`, if the other clients' mean there was `without`."""
    scale = (1 - share) * own.hyperparameters.learning_rate / other.hyperparameters.learning_rate
    change = with_client.change()
    return {name: (change[name] - scale * delta) / share for name, delta in without.change().items()}


def _exposed(truth: RealData) -> Iterator[tuple[str, int, dict[str, float]]]:
    """For each sum and each victim that it lacks, yield the nearest round with the same clients and that victim."""
    rounds: dict[frozenset[str], dict[int, dict[str, float]]] = {}
    for number, sums in truth.sums.items():
        for weights in sums:
            rounds.setdefault(frozenset(weights), {})[number] = dict(weights)
    for client in map(str, np.unique(truth.trained.clients)):
        for clients, without in rounds.items():
            if client not in clients and (larger := rounds.get(clients | {client})):
                for number in sorted({min((abs(n - lacking), n) for n in larger)[1] for lacking in without}):
                    yield client, number, larger[number]


def _vector(update: Weights, like: Weights) -> NDArray[np.float64]:
    return np.concatenate([np.ravel(update[name]) for name in like], dtype=np.float64)
