"""Names the tasks of one consortium: `P`, then `P.2`, `P.3` and so on. The surveys before task `T` are `T.survey-K`."""

import re

_ID = re.compile(r"(?P<series>.+?)(?:\.(?P<number>[2-9]|[1-9][0-9]{1,5}))?(?:\.survey-[1-9][0-9]{0,5})?")


def nth_task(series: str, number: int) -> str:
    """Return the id of a consortium's task. The first is number 1, and gives the series its name."""
    return series if number == 1 else f"{series}.{number}"


def survey_id(task_id: str, attempt: int) -> str:
    """Return the id under which the silos agree on a task's data. The first attempt is number 1."""
    return f"{task_id}.survey-{attempt}"


def series_of(task_id: str) -> str:
    """Return the id of the first task of the consortium that this task or survey belongs to."""
    return _parts(task_id)["series"]


def number_of(task_id: str) -> int:
    """Return the number of this task, or of the task that this survey is for."""
    return int(_parts(task_id)["number"] or 1)


def _parts(task_id: str) -> re.Match[str]:
    found = _ID.fullmatch(task_id)
    assert found, "an id is one line, and not empty"
    return found
