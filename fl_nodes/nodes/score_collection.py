"""The server's side of scoring at the silos: it asks them to score a new model, and combines their replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal

from .. import silo_scores
from ..events import ScoreMissing
from ..history import Signed
from .collection import Offer, RoundResults
from .node import Node
from .runtime import ServerRuntime
from .task_view import TaskView
from .waiting import Wait


@dataclass(frozen=True)
class ScoreCollector:
    """Gets a model's score before the model's own record is published, so that the record can end the task."""

    node: Node[ServerRuntime]
    view: TaskView
    round_timeout: float

    def collect(
        self, opening: records.GlobalModel, results: RoundResults, model: records.FileRef, is_void: bool
    ) -> tuple[records.SiloScore | None, str | None]:
        """Have the silos score the `model` that was made from `results`, if that is due.

        Returns the score, and the digest of the records that it rests on.
        The last model of a task that `is_void`, since a silo has withdrawn, needs no score.
        """
        node, task, round_id = self.node, self.view.task, opening.round_id
        if not (rows := silo_scores.silos_to_ask(task, opening, model.sha256, results.included)):
            self._note_too_few(round_id, results.included)
            return silo_scores.kept_score(opening, model.sha256), None
        if is_void and not self.view.score_request(node.gateway, round_id):
            return None, None
        request = records.ScoreRequest(
            task_id=task.task_id,
            node_id=node.node_id,
            round_id=round_id,
            model=model,
            silos=list(rows),
            excluded=results.excluded,
        )
        try:
            receipt = node.gateway.submit("scoreRequest", request)  # After a restart, this changes nothing.
        except Refusal as refusal:
            earlier = self.view.score_request(node.gateway, round_id) if refusal.reason == "conflict" else None
            if not earlier:
                raise
            receipt = node.gateway.submit("scoreRequest", earlier)
            if (earlier.model, earlier.silos) != (model, request.silos):
                node.emit(ScoreMissing(round_id=round_id, why="the server made another model before it restarted"))
                return None, records.inputs_digest({node.node_id: receipt.tx_id})
        replies = self._replies(request, receipt.block)
        score = silo_scores.combine(task, rows, {silo: signed.record for silo, signed in replies.items()})
        read = {silo: replies[silo].tx_id for silo in rows} if score.figures else {}
        return score, records.inputs_digest({node.node_id: receipt.tx_id, **read})

    def settled_results(self, opening: records.GlobalModel) -> RoundResults | None:
        """After a restart: return what a plain round's model was made from, if the silos have been asked about it.

        An update that came later would give another model. A secure round's own steps have settled that already.
        """
        gateway, task = self.node.gateway, self.view.task
        if not task.score_every or task.secure or not (request := self.view.score_request(gateway, opening.round_id)):
            return None
        answers = self.view.records_of(gateway, opening.round_id)
        tx_ids = {client: answers[client].tx_id for client in opening.cohort if client in answers}
        return RoundResults([answers[client].record for client in tx_ids], {}, tx_ids).without(request.excluded)

    def _replies(self, request: records.ScoreRequest, block: int) -> dict[str, Signed[records.ScoreReply]]:
        node, round_id, awaited, replies = self.node, request.round_id, set(request.silos), {}
        wait = Wait(node, round_id, block, self.round_timeout)
        for signed in wait.for_answers(awaited, partial(self.view.scores, node.gateway, round_id), step="score"):
            replies[(reply := signed.record).node_id] = signed
            if reply.refusal:
                node.emit(ScoreMissing(round_id=round_id, why=f"{reply.node_id} refused as {reply.refusal}"))
                return replies
        if awaited:
            silent = ", ".join(records.in_node_order(awaited)[:10])
            node.emit(ScoreMissing(round_id=round_id, why=f"{silent} did not answer in time"))
        return replies

    def _note_too_few(self, round_id: int, usable: Sequence[Offer]) -> None:
        offers, fewest = sum(bool(answer.held_out) for answer in usable), silo_scores.fewest_silos(self.view.task)
        if offers < fewest:
            why = f"{offers} of the round's silos offered held-out rows, and a score needs {fewest}"
            self.node.emit(ScoreMissing(round_id=round_id, why=why))
