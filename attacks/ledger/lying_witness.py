from dataclasses import dataclass

from fedwitness.chaincode.records import WitnessOutcome

from ..base import Attack, WitnessContext


@dataclass(frozen=True)
class LyingWitness(Attack):
    """A client that is called as a witness says that it was refused a file that it got, or else that it got the file.

    With `says`, it always reports that. It acts only in a round in which another client's file is lost.
    """

    works_on_sums = True

    says: WitnessOutcome | None = None

    def attack_witness_report(self, outcome: str, context: WitnessContext) -> str:
        return self.says or ("refused" if outcome == "served" else "served")
