"""Evens out a round's training over the workers, since a random cohort seldom falls evenly on them."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from ..experiment.experiment import Experiment
from ..plugins.experiments import MODEL
from ..scenarios.schema import cores

# More would only wait for each other's turn in Python.
_MOST_SCORING_THREADS = 4


@dataclass(frozen=True)
class LoadBalancer:
    """Assigns clients to workers, alike in every process. A client's home serves its model, wherever it trained."""

    workers: int
    homes: Mapping[str, int]
    samples: Mapping[str, int]
    #: The clients that leave nothing in a process from one round to the next.
    movable: Set[str]

    def assign(self, cohort: Sequence[str]) -> list[list[str]]:
        assignments: list[list[str]] = [[] for _ in range(self.workers)]
        for client in cohort:
            if client in self.homes:
                assignments[self.homes[client]].append(client)
        loads = [sum(self.samples[client] for client in assigned) for assigned in assignments]
        while True:
            most, least = loads.index(max(loads)), loads.index(min(loads))
            gap = loads[most] - loads[least]
            helpful = [
                client for client in assignments[most] if client in self.movable and 0 < self.samples[client] < gap
            ]
            if not helpful:
                return assignments
            moved = min(helpful, key=lambda client: abs(gap - 2 * self.samples[client]))
            assignments[most].remove(moved)
            assignments[least].append(moved)
            loads[most] -= self.samples[moved]
            loads[least] += self.samples[moved]


def scoring_threads(experiment: Experiment) -> int:
    """Count the server's scoring threads. Where training fills the cores, taking turns costs less than sharing them."""
    scenario = experiment.scenario
    has_metrics = experiment.metrics or experiment.campaigns_with(("measure",))
    is_known_safe = scenario.model.name in MODEL.built_in and scenario.device == "cpu" and not has_metrics
    # A model that uses each weight once for a sample trains so quickly that its rounds leave gaps for the score.
    reuses_weights = experiment.data.vocabulary or any(len(t.shape) > 2 for t in experiment.learner.spec.tensors)
    fills_cores = cores() <= min(scenario.workers, scenario.cohort_size, _MOST_SCORING_THREADS)
    return cores() if is_known_safe and reuses_weights and fills_cores else 1
