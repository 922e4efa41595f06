from dataclasses import dataclass

from ..base import Attack, NodeContext


@dataclass(frozen=True)
class RigCohort(Attack):
    """The server gives the victims' seats in each cohort to other clients, as far as there are any."""

    def attack_cohort(self, cohort: list[str], context: NodeContext) -> list[str]:
        victims, seated = set(context.clients), set(cohort)
        kept = [client for client in cohort if client not in victims]
        spare = [client for client in context.members if client not in victims and client not in seated]
        stand_ins = [spare[n] for n in context.rng.permutation(len(spare))[: len(cohort) - len(kept)]]
        return kept + stand_ins or cohort[:1]
