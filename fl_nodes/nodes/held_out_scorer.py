"""A silo's side of scoring: it fetches the new global model, scores it on its held-out rows, and replies."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.client import GatewayUnreachable

from .. import silo_scores
from ..algorithms.secure.primitives import KeyPair
from ..data.samples import DataSet, Samples
from ..defenses.privacy import ClientDp, DpSgd
from ..events import GatewayLost, ScoreGiven
from ..exchange.receiving import MemoryFile
from ..history import Signed
from ..model_file import view_weights
from ..objectives.base import Objective, Predictions
from ..objectives.detection import DIRECTIONS
from ..randomness import generator, seed_libraries
from ..round_rules import publishable
from ..weights import UnusableModel, Weights
from .mask_memory import mask_secret
from .node import Node
from .runtime import ClientRuntime
from .task_view import TaskView
from .trainer import Trainer

Request = Signed[records.ScoreRequest]


class _LastReply(records.Strict):
    format: Literal[1] = 1
    reply: records.ScoreReply


class _Refused(Exception):
    def __init__(self, reason: records.ScoreRefusal, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@dataclass(frozen=True)
class Offer:
    """The held-out samples that a silo scores on. `rows` is their weight in a score, or 0 for the reason `why_none`."""

    samples: Samples
    rows: int = 0
    why_none: str = ""


def offer_of(held_out: Samples, trainer: Trainer, objective: Objective, data: DataSet) -> Offer:
    """Decide whether a silo offers its held-out rows for scoring.

    The offer is public. So it depends on no model, or a server could choose models that ask about single rows.
    """
    metric = trainer.task.metric
    if any(isinstance(defense, ClientDp | DpSgd) for defense in trainer.defenses):
        return Offer(held_out, 0, "its privacy noise would not cover a score")
    if not len(held_out):
        return Offer(held_out, 0, "it holds out no rows")
    if metric in (*DIRECTIONS, "r2") and _is_undefined(metric, objective, data, held_out):
        return Offer(held_out, 0, f"the labels of its held-out rows are too much alike to give {metric}")
    return Offer(held_out, objective.count(objective.encode(held_out.y, data)))


def _is_undefined(metric: str, objective: Objective, data: DataSet, held_out: Samples) -> bool:
    y = np.unique(held_out.y)[:2] if data.targets == "classes" else held_out.y
    outputs = np.zeros((len(y), *objective.output_spec(data).shape))
    found = objective.summary_metrics(Predictions(lambda: iter([(outputs, y)]), {"loss": 0.0}))
    return metric in found and found[metric] is None


class HeldOutScorer:
    """For each request, a worker calls `prepare`, runs the job on the thread that trains, and calls `send`.

    `folder` is the client's `masking_folder`.
    """

    def __init__(self, node: Node[ClientRuntime], view: TaskView, trainer: Trainer, offer: Offer, folder: Path) -> None:
        self.rows, self._held_out = offer.rows, offer.samples
        self._node = node
        self._view = view
        self._trainer = trainer
        self._folder = folder
        self._last_reply = folder / "score.json"
        self._fetched: dict[str, Weights] = {}

    def take_model(self, sha256: str) -> Weights | None:
        """Return the model with this digest if it has just been scored, so that its round need not fetch it again."""
        fetched, self._fetched = self._fetched, {}
        return fetched.get(sha256)

    def prepare(self, signed: Request, is_open: Callable[[], bool]) -> Callable[[], records.ScoreReply] | None:
        """Check the request, and fetch its model. Returns the job that scores it, unless that is done or refused."""
        node, view, request = self._node, self._view, signed.record
        try:
            if view.task.secure and (last := self._stored_reply()) and last.round_id >= request.round_id:
                if last.request_tx_id != signed.tx_id:  # Two sums in one round could give away their difference.
                    raise _Refused("bad-request", "it has answered another request of this round, or of a later one")
                self.send(last)
                return None
            answers = view.records_of(node.gateway, request.round_id)
            own = getattr(answers.get(node.node_id), "record", None)
            if not (isinstance(own, records.LocalModel | records.MaskKey) and own.held_out):
                raise _Refused("bad-request", "it has offered no rows in this round")
            if own.held_out != self.rows:
                raise _Refused("restarted", "its held-out rows have changed since it offered them")
            masking = self._masking(request, own, answers) if isinstance(own, records.MaskKey) else None
            weights = self._fetch(request, is_open)
        except _Refused as refused:
            self.send(self._reply(signed, refusal=refused.reason), str(refused))
            return None
        except GatewayUnreachable as error:
            node.emit(GatewayLost(node_id=node.node_id, round_id=request.round_id, detail=str(error)))
            return None

        def job() -> records.ScoreReply:
            figures = self._figures(weights, request.round_id)
            if not masking:
                return self._reply(signed, figures=figures)
            masked = silo_scores.masked_figures(figures, own.held_out, *masking, signed.tx_id)
            return self._stored(self._reply(signed, masked=masked))

        return job

    def send(self, reply: records.ScoreReply, why_refused: str = "") -> None:
        node = self._node
        node.emit(ScoreGiven(node_id=node.node_id, round_id=reply.round_id, why_refused=why_refused))
        try:
            node.gateway.submit("scoreReply", reply)
        except GatewayUnreachable as error:
            node.emit(GatewayLost(node_id=node.node_id, round_id=reply.round_id, detail=str(error)))
        except Refusal as refusal:
            # A conflict is with the reply that it gave before it was restarted.
            if refusal.reason not in ("closed-round", "conflict"):
                raise

    def _masking(
        self, request: records.ScoreRequest, own: records.MaskKey, answers: dict[str, Signed[records.Record]]
    ) -> tuple[KeyPair, list[str]]:
        """Return its key pair of this round, and the keys of all in the sum. It trusts no check of the contract's."""
        view, keys = self._view, set()
        for silo in request.silos:
            key = getattr(answers.get(silo), "record", None)
            if not (isinstance(key, records.MaskKey) and key.held_out and key.global_tx_id == own.global_tx_id):
                raise _Refused("bad-request", f"{silo} has offered no rows in this round")
            if silo != own.node_id and not self._node.runtime.accepts_peer(view.roster.pinned_keys[silo]):
                raise _Refused("not-a-peer", f"{silo} is not among its peers")
            keys.add(key.key)
        if len(keys) < silo_scores.fewest_silos(view.task):
            raise _Refused("too-few", f"a sum of {len(keys)} is below the floor")
        secret = mask_secret(self._folder, request.round_id)
        if not secret or (pair := KeyPair(bytes.fromhex(secret))).public != own.key:
            raise _Refused("restarted", "it has lost this round's secret")
        return pair, list(keys)

    def _fetch(self, request: records.ScoreRequest, is_open: Callable[[], bool]) -> Weights:
        node, view, file = self._node, self._view, request.model
        if file.size > view.task.max_model_size:
            raise _Refused("no-model", f"the model has {file.size} bytes")
        try:
            opening = view.global_record(node.gateway, request.round_id)
            node.fetch(view, opening, file, (copy := MemoryFile(file)).receive, is_open)
            weights = view_weights(copy.content, view.task.model.tensors)
        except UnusableModel as error:
            raise _Refused("no-model", str(error)) from None
        self._fetched = {file.sha256: weights}
        return weights

    def _figures(self, weights: Weights, round_id: int) -> dict[str, float | None]:
        trainer = self._trainer
        seed_libraries(generator(trainer.seed, round_id, trainer.node_id, "libraries/held-out"))
        trainer.engine.set_parameters(weights)
        score = trainer.engine.evaluate(self._held_out, all_metrics=True)
        return {metric: publishable(score.of(metric)) for metric in silo_scores.metrics_of(trainer.task)}

    def _reply(self, signed: Request, **content: object) -> records.ScoreReply:
        place = {"task_id": self._view.task_id, "node_id": self._node.node_id, "round_id": signed.record.round_id}
        return records.ScoreReply.model_validate(place | {"request_tx_id": signed.tx_id} | content)

    def _stored_reply(self) -> records.ScoreReply | None:
        file = self._last_reply
        return _LastReply.model_validate_json(file.read_bytes()).reply if file.exists() else None

    def _stored(self, reply: records.ScoreReply) -> records.ScoreReply:
        with (draft := self._last_reply.with_suffix(".part")).open("wb") as file:
            file.write(_LastReply(reply=reply).model_dump_json().encode())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._last_reply)
        return reply
