"""The default selector."""

from dataclasses import dataclass

from fedwitness.chaincode.roster import lowest_tickets

from .base import SelectionContext


@dataclass(frozen=True)
class Uniform:
    """Clients drawn evenly and without replacement, anew in each round."""

    def __call__(self, clients: list[str], size: int, context: SelectionContext) -> list[str]:
        return lowest_tickets(clients, size, context.seed, context.round_id)


SELECTORS = {"uniform": Uniform}
