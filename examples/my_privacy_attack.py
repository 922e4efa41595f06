from dataclasses import dataclass

import numpy as np

import fedwitness


@dataclass(frozen=True)
class MeanInput(fedwitness.PrivacyAttack):
    """Guesses each victim's mean input from the change of the first layer of `mlp`."""

    metric = "mean correlation with the client's mean input"
    control = "the same for its test samples"

    def infer(self, observation):
        guesses = {}
        for _, update, clients in observation.first_updates():
            change = update.change()
            guesses |= dict.fromkeys(clients, change["1.bias"] @ change["1.weight"])
        return guesses

    def score(self, guess, truth):
        def correlation(records):
            means = {client: records.inputs[records.clients == client].mean(axis=0) for client in guess}
            return np.mean([np.corrcoef(guess[c], means[c].ravel())[0, 1] for c in guess]) if guess else 0

        return fedwitness.PrivacyScore(correlation(truth.trained), correlation(truth.held_out))
