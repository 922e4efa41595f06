from dataclasses import dataclass

from fedwitness.fl_nodes.weights import Weights

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class Scale(Attack):
    """Model replacement: a client multiplies its update by `factor`. List it after the attack that it carries.

    With n clients of equal weight and the server's learning rate r, a factor of n / r replaces the global model.

    Source: Bagdasaryan et al., "How To Backdoor Federated Learning", 2020.
    """

    factor: float = 10.0

    def attack_after_training(self, update: Weights, context: NodeContext) -> Weights:
        return {name: self.factor * delta for name, delta in update.items()}
