"""Describes a task's rounds for the page, and keeps their totals. A closed round is read only once."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.history import Round

from ..runs.secure_rounds import GroupRound, group_rounds, rounding_error
from ..runs.timeline import Timeline
from .glossary import describe_outcome
from .participation import LINK_COLUMNS, outcomes, transfers


class TaskRounds:
    """The totals over one task's closed rounds."""

    def __init__(self) -> None:
        self.closed = 0
        self.states = Counter[str]()
        self.rounding_error = 0.0
        self.has_reported_figures = False
        self._links: dict[str, Counter[str]] = defaultdict(Counter)

    def read_on(self, timeline: Timeline) -> Iterator[tuple[Round, dict[str, Any]]]:
        """Yield each round that has closed since the last call, and then the open one, with its description."""
        for one in timeline.rounds[self.closed :]:
            moved: dict[str, set[str]] = defaultdict(set)
            for client, added in transfers(timeline, one):
                moved[client].update(added)
                if one.closing_record:
                    self._links[client].update(added)
            described = _described(timeline.task, one, moved)
            if closing := one.closing_record:
                self.closed += 1
                for outcome in described["outcomes"]:
                    self.states[outcome["state"]] += len(outcome["clients"])
                self.rounding_error = max(self.rounding_error, rounding_error(timeline.task, one))
                figures = closing.record.test_accuracy, closing.record.training_loss
                self.has_reported_figures |= figures != (None, None)  # Under `dp-sgd` the clients publish none.
            yield one, described

    def links(self) -> list[list[object]]:
        """Return a row of `LINK_COLUMNS` for each client."""
        clients = records.in_node_order(self._links)
        return [[client, *(self._links[client][name] for name in LINK_COLUMNS[1:])] for client in clients]


def sum_row(group: GroupRound) -> dict[str, object]:
    """Return a group's row in the table of secure sums."""
    return {
        "round": group.round,
        "group": group.group,
        "offered": len(group.clients),
        "summed": len(group.summed),
        "attempts": group.attempts,
        "phases": ", ".join(group.phases),
        "outcome": group.outcome,
    }


def _described(task: records.Task, one: Round, moved: dict[str, set[str]]) -> dict[str, Any]:
    """Describe a round. Clients that fared alike are listed together. `moved` has the counts that each one added to."""
    alike: dict[tuple[str, str, bool, str, str], list[str]] = defaultdict(list)
    answers, opening, closing = one.answers, one.global_record, one.closing_record
    for client, state, reason in outcomes(one):
        added, has_offered = moved[client], client in one.models or client in one.keys
        down = "failed" if "failed_downloads" in added else "done" if "downloads" in added else "none"
        up = "failed" if "failed_uploads" in added else "done" if "uploads" in added else "offered" * has_offered
        alike[state, reason, client in answers, down, up or "none"].append(client)
    return {
        "number": one.number,
        "task": opening.record.task_id,
        "opening": {"block": opening.block, "sha256": opening.record.sha256},
        "closing": closing and {"block": closing.block, "sha256": closing.record.sha256},
        "outcomes": [
            {"state": state, "words": describe_outcome(state, why, answered), "down": down, "up": up, "clients": names}
            for (state, why, answered, down, up), names in alike.items()
        ],
        "sums": [list(sum_row(group).values()) for group in group_rounds(task, one)],
    }
