"""Computes each task's encoding again from the records of the survey that it names."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.survey.agreement import Agreement, NoResult

from .findings import Finding, Location


class SurveyAudit:
    """Keeps the surveys' records. The contract has checked their order, and that every silo confirmed the task's."""

    codes = ("wrong-encoding", "survey-unread")

    def __init__(self) -> None:
        self._surveys: dict[str, records.Survey] = {}
        self._answers: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)

    def add(self, record: records.SurveyRecord) -> None:
        if isinstance(record, records.Survey):
            self._surveys[record.task_id] = record
        elif isinstance(record, records.SurveyDescription | records.SurveySums):
            self._answers[record.task_id, record.step][record.node_id] = record

    def check(self, task: records.Task, at: Location) -> Iterator[Finding]:
        """Yield what is wrong with the encoding of a task that the contract has accepted."""
        if not task.survey:
            return
        name, server = task.survey.survey_id, task.node_id
        if not (survey := self._surveys.get(name)):
            yield at.unchecked("survey-unread", None, f"The encoding comes from {name}, which ledger/ does not list.")
            return
        agreement = Agreement(survey, self._answers[name, "description"])
        try:
            if agreement.encoding(agreement.totals(self._answers[name, "sums"])) == task.model.encoding:
                return
            why = "its records give another"
        except NoResult as error:
            why = f"its records give none: {error}"
        yield at.proof("wrong-encoding", server, f"{server} declared an encoding as the result of {name}, but {why}.")
