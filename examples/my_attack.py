from dataclasses import dataclass

import fedwitness


@dataclass(frozen=True)
class Reverse(fedwitness.Attack):
    """Sends the update the wrong way round."""

    factor: float = 5.0

    def attack_after_training(self, update, context):
        return {name: -self.factor * delta for name, delta in update.items()}
