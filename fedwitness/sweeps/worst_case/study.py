"""What a worst case stores beside its sweep's runs, in sweep.yaml."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from ...scenarios.loading import Plan

NO_ATTACK = "none"


class LeftOut(BaseModel):
    """Runs that were refused: those of a rule, of an attack, or of that attack against that rule."""

    rule: str | None = None
    attack: str | None = None
    reason: str


class Study(BaseModel):
    """The terms of a worst case. `rules` and `attacks` give each label's settings in words, the user's rule first."""

    metric: str
    higher_is_better: bool
    clients: int
    attackers: int
    rounds: int
    rules: dict[str, str]
    attacks: dict[str, str]
    #: The attacks that each run with no attack holds with no client, in order, so that they measure their floors.
    measuring: list[str]
    left_out: list[LeftOut]
    notes: list[str]
    keeps_runs: bool

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude={"measuring", "keeps_runs"})

    def refuses(self, choice: dict[str, Any]) -> bool:
        return any((one.rule, one.attack) == (choice["rule"], choice["attack"]) for one in self.left_out)


@dataclass(frozen=True)
class StudyPlan(Plan):
    """The plan of a worst case. Its `axes` hold labels, and it has no run for a pair that the study refuses."""

    study: Study = field(kw_only=True)
