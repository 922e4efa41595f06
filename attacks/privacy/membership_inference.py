from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.sharing import rows_by_group

from .base import PrivacyAttack, PrivacyScore, RealData
from .model import ObservedModel
from .observation import Observation

_LEAST_LOSS = 1e-12


@dataclass(frozen=True)
class MembershipInference(PrivacyAttack):
    """Tells whether a victim trained on a given record, by how far its updates lower the record's loss.

    It adds up the drops of the loss's logarithm, since the loss itself has little left to drop once it is low. With the
    global models alone, that is the first loss over the last.

    Source: Yeom et al., "Privacy Risk in Machine Learning: Analyzing the Connection to Overfitting", 2018.
    """

    needs_candidates = True
    metric = "AUC, training records against others of the same client and class"
    control = "chance"

    def check_model(self, model: ObservedModel) -> None:
        rng = np.random.default_rng(0)
        model.losses(model.random_inputs(2, rng), model.random_targets(2, rng))

    def infer(self, observation: Observation) -> NDArray[np.float64]:
        """Return a number for each candidate, which is higher if it is more likely to have been trained on."""
        model, candidates = observation.model, observation.candidates
        assert candidates is not None
        drops = np.zeros(len(candidates))
        for one in observation.rounds:
            start, closest = one.global_model(), {c: one.closest_update(c) for c in observation.victims}
            for update in one.updates:
                rows = np.isin(candidates.clients, [client for client, own in closest.items() if own is update])
                if len(records := candidates[rows]):
                    for sign, change in (1, None), (-1, update.change()):
                        model.load(start, change)
                        drops[rows] += sign * np.log(np.maximum(model.losses(records.inputs, records.y), _LEAST_LOSS))
        return drops

    def score(self, guess: NDArray[np.float64], truth: RealData) -> PrivacyScore:
        is_member, guess = truth.was_trained_on, np.nan_to_num(guess, nan=-np.inf)
        if guess.shape != is_member.shape:
            raise ValueError(f"the guess must hold one number for each of the {len(is_member)} candidates")
        wins = variance = 0.0
        for rows in rows_by_group(truth.candidate_groups).values():
            members, others = guess[rows][is_member[rows]], np.sort(guess[rows][~is_member[rows]])
            below = np.searchsorted(others, members, "left") + np.searchsorted(others, members, "right")
            wins += below.sum() / 2 / len(others)
            variance += len(members) * (len(rows) + 1) / (12 * len(others))  # Of those wins, for a random guess.
        count = int(is_member.sum())
        sizes = f"{count:,} training records against {len(guess) - count:,} others"
        return PrivacyScore(wins / count, 0.5, f"{sizes}. Chance has a deviation of {variance**0.5 / count:.3f}.")
