from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, Context, NodeContext


@dataclass(frozen=True)
class InconsistentModels(Attack):
    """The server keeps all clients but the first victim from learning, so that the sum would be the victim's update.

    With `how: model`, it serves them a model of zeros, in which a ReLU network has a gradient only in its last bias.
    With `settings`, it signs a second global record with a learning rate of 0, and the ledger's operator shows them
    that one.

    Source: Pasquini, Francati and Ateniese, "Eluding Secure Aggregation in Federated Learning via Model
    Inconsistency", 2022.
    """

    reaches_all = True
    how: Literal["model", "settings"] = "model"

    def attack_serve_global(self, weights: Weights, context: NodeContext) -> Weights:
        if self.how != "model" or context.node_id == context.clients[0]:
            return weights
        return {name: np.zeros_like(values) for name, values in weights.items()}

    def attack_shown_settings(self, settings: Hyperparameters, context: Context) -> Hyperparameters:
        if self.how != "settings" or context.node_id == context.clients[0]:
            return settings
        return replace(settings, learning_rate=0.0)
