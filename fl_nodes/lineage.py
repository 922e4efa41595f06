"""Works out whose data went into a model, across a consortium's tasks. The server and the audit both use it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from fedwitness.chaincode import records


@dataclass
class Participation:
    """Who was drawn in one task, and from which round on.

    Being drawn counts as taking part: even an update that was left out, or a decline, may have swayed a rule.
    """

    task: records.Task
    first_rounds: dict[str, int] = field(default_factory=dict)
    #: The round that the newest global model opens.
    newest: int = 0

    def add(self, record: records.GlobalModel) -> None:
        """Take in the task's next global record."""
        self.newest = record.round_id
        for client in record.cohort:
            self.first_rounds.setdefault(client, record.round_id)


@dataclass(frozen=True)
class Lineage:
    """Follows tasks back through their parents. A model is named by its task, and by the round that it opens."""

    of: Callable[[str], Participation]

    def contributors(self, task_id: str, round_id: int) -> set[str]:
        """Return the silos whose data went into that model, or into its scaling."""
        found: set[str] = set()
        for part, until in self._back_from(task_id, round_id):
            found.update(client for client, first in part.first_rounds.items() if first < until)
            found.update(part.task.survey.silos if part.task.survey else ())
        return found

    def origin(self, task_id: str) -> records.Task:
        """Return the task with no parent that this one's model goes back to."""
        *_, (first, _) = self._back_from(task_id, 1)
        return first.task

    def rounds_before(self, task_id: str, round_id: int) -> int:
        """Return how many rounds went into that model."""
        return sum(until - 1 for _, until in self._back_from(task_id, round_id))

    def models_without(self, silos: Collection[str], task_id: str) -> Iterator[tuple[str, int]]:
        """Yield the trained models on the way to the task's newest that hold nothing of these silos, newest first."""
        for part, until in self._back_from(task_id, self.of(task_id).newest):
            if self.contributors(own := part.task.task_id, 1).isdisjoint(silos):
                newest = min([until, *(part.first_rounds.get(silo, until) for silo in silos)])
                yield from ((own, round_id) for round_id in range(newest, 1, -1))

    def _back_from(self, task_id: str, round_id: int) -> Iterator[tuple[Participation, int]]:
        while True:
            yield (part := self.of(task_id)), round_id
            # A repair, which only a simulation makes, is no part of a consortium's series.
            if not (part.task.follows and (parent := part.task.parent)):
                return
            task_id, round_id = parent.task_id, parent.round_id
