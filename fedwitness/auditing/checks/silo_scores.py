"""Checks the scores that the silos give to each global model, and that the task stops by them."""

import math
from collections.abc import Iterator
from typing import Any

from fedwitness.chaincode import records
from fedwitness.fl_nodes import silo_scores
from fedwitness.fl_nodes.history import Round, Signed

from ..context import AuditContext
from ..findings import Finding, Location
from .base import Check, closing_of, location_of, some_names


class SiloScoresCheck(Check):
    """Works out again who had to be asked, what their replies give, and what the server had to do about it."""

    codes = ("wrong-scorers", "wrong-score", "missed-stop", "score-ignored", "no-score")
    covers = (records.ScoreRequest, records.ScoreReply)

    def __init__(self) -> None:
        self._last_score: records.SiloScore | None = None
        self._unanswered: dict[str, list[Location]] = {}

    def on_round(self, round: Round, context: AuditContext) -> Iterator[Finding]:
        task, (closing, at), opening = context.task, closing_of(round), round.global_record.record
        server, request = task.node_id, round.score_request and round.score_request.record
        answers = round.models | round.keys
        usable = [answers[client].record for client in round.usable if client in answers]
        rows, due = silo_scores.silos_to_ask(task, opening, closing.sha256, usable), None
        if request and request.model.sha256 != closing.sha256:
            message = f"{server} had the silos score another model than the one with which it closed the round."
            yield at.suspicion("wrong-scorers", server, message)
        elif (asked := request.silos if request else []) != list(rows):
            message = f"{server} asked {some_names(asked)} for a score, where the task asks for {some_names(rows)}."
            if request or not closing.on_withdrawal:  # A withdrawal's last model needs no score.
                yield at.proof("wrong-scorers", server, message)
        elif rows:
            replies = {silo: signed.record for silo, signed in round.scores.items()}
            due = silo_scores.combine(task, rows, replies)
            for silo in (silo for silo in rows if silo not in replies or replies[silo].refusal):
                self._unanswered.setdefault(silo, []).append(at)
            if due.figures and closing.silo_score == (unread := due.model_copy(update={"figures": {}})):
                # A reply may land between the end of an honest server's wait and its record.
                message = f"{server} signed no score, though every silo's reply is on the ledger before its record."
                yield at.suspicion("score-ignored", server, message)
                due = unread
        else:
            due = silo_scores.kept_score(opening, closing.sha256)
        yield from self._compare(closing, due, at, task)

    def on_open(
        self, signed: Signed[records.GlobalModel], last: Round | None, context: AuditContext
    ) -> Iterator[Finding]:
        if last is None:
            yield from self._compare(signed.record, None, location_of(signed), context.task)

    def _compare(
        self, record: records.GlobalModel, due: records.SiloScore | None, at: Location, task: records.Task
    ) -> Iterator[Finding]:
        server, signed = task.node_id, record.silo_score
        if not _agree(signed, due):
            message = f"{server} signed {_in_words(signed)}, where the silos' replies give {_in_words(due)}."
            yield at.proof("wrong-score", server, message)
        elif record.cohort and silo_scores.stop_reason(task, signed):
            message = f"{server} opened round {record.round_id}, though {_in_words(signed)} meets the stop rule."
            yield at.proof("missed-stop", server, message)
        self._last_score = signed

    def on_record(self, signed: Signed[Any], context: AuditContext) -> Iterator[Finding]:
        task, finish, score = context.task, signed.record, self._last_score
        if not (isinstance(finish, records.Finish) and task.score_every):
            return
        own = silo_scores.figure_of(score, task.metric) if task.objective or task.stop_at is not None else None
        if (finish.accuracy, finish.score) != (silo_scores.figure_of(score, "accuracy"), own):
            message = (
                f"{task.node_id} finished with accuracy {finish.accuracy} and score {finish.score}, "
                f"where the final model's record has {_in_words(score)}."
            )
            yield location_of(signed).proof("wrong-score", task.node_id, message)

    def on_end(self, context: AuditContext) -> Iterator[Finding]:
        for silo, places in self._unanswered.items():
            message = (
                f"{silo} refused or missed {len(places)} of the requests for a score, or the server stopped waiting "
                "for it. Those models have no score, so no stop rule could hold for them."
            )
            yield places[0].note("no-score", silo, message)


def _agree(signed: records.SiloScore | None, due: records.SiloScore | None) -> bool:
    """Allow for the last bits of a logarithm, which differ between machines."""
    if not (signed and due):
        return signed == due
    if (signed.silos, signed.rows, signed.figures.keys()) != (due.silos, due.rows, due.figures.keys()):
        return False
    pairs = ((value, due.figures[name]) for name, value in signed.figures.items())
    return all(a == b or (a is not None and b is not None and math.isclose(a, b, rel_tol=1e-12)) for a, b in pairs)


def _in_words(score: records.SiloScore | None) -> str:
    if not score:
        return "no score"
    figures = ", ".join(f"{name} {value}" for name, value in score.figures.items() if value is not None)
    return f"{figures or 'no figure'} {silo_scores.describe(score)}"
