"""A client: it fetches the round's global model, has its trainer train, and publishes the result."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.client import GatewayUnreachable

from ..algorithms.secure.client import Participant
from ..algorithms.secure.encoding import Contribution, Layout
from ..defenses.base import Defense
from ..events import (
    ClientDeclined,
    CommittedAnew,
    CostMeasured,
    GatewayLost,
    KeyPublished,
    LocalModelPublished,
    ModelFound,
    UpdateClipped,
    model_fields,
)
from ..exchange.receiving import MemoryFile
from ..exchange.routes import Holder
from ..history import Signed
from ..model_file import view_weights
from ..round_rules import files_of, is_too_large
from ..weights import UnusableModel, Weights
from .defense_routes import DefenseRoutes
from .held_out_scorer import HeldOutScorer, Offer
from .mask_memory import MaskMemory, RoundIsOver, forget_before, masking_folder
from .node import Node
from .runtime import ClientRuntime
from .secure_client import Masking, figures_to_mask
from .state import StateFolder, StateStore
from .task_view import TaskView
from .trainer import Assignment, Draft, Trainer
from .witnessing import try_transfer

# a round's global record -> why the client does not take part in it, if it does not
Objection = Callable[[records.GlobalModel], records.DeclineReason | None]

_REPORTED = ("node_id", "round_id", "role", "sha256", "size", "training_accuracy", "test_accuracy")
_OBJECTIONS = {"by-choice": "it chose not to take part", "unavailable": "it is not available"}


class Client:
    """A worker calls `join` once, and in each round `prepare`, `train`, `store` or `offer`, and `publish`."""

    def __init__(
        self,
        node: Node[ClientRuntime],
        view: TaskView,
        trainer: Trainer,
        objection: Objection = lambda global_record: None,
        serving: Sequence[Defense] = (),
        state_folder: StateFolder | None = None,
        *,
        held_out: Offer | None = None,
    ) -> None:
        """`held_out` is what it offers, in a task whose models the silos score."""
        self.node = node
        self.view = view
        self.trainer = trainer
        self._objection = objection
        self._routes = DefenseRoutes(node, view, serving)
        self.state = StateStore(state_folder, node.node_id, trainer.parts)
        self._state_folder = state_folder
        self.scorer = HeldOutScorer(node, view, trainer, held_out, self._masking_folder) if held_out else None

    @property
    def holder(self) -> Holder:
        """What the exchange needs in order to serve this client's files."""
        return Holder(self.node.gateway.signer, self.file_for, partial(self._routes.serve, self.own_file))

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        return self.own_file(sha256) if caller.public_key == self.view.task.public_key else None

    def own_file(self, sha256: str) -> Path | None:
        """Return where the file is that it hands out under this digest."""
        return self.node.store.path(sha256)

    def join(self) -> None:
        self.join_with(len(self.trainer.load_data()[0]))

    def join_with(self, num_samples: int) -> None:
        """Join, or after a restart commit anew if what it trains from has changed."""
        node = self.node
        if round_id := self.view.join(node.gateway, num_samples, node.address, self.trainer.commitment):
            self.trainer.keep_earlier_until(round_id)
            if round_id <= self.view.task.rounds:
                node.emit(CommittedAnew(node_id=node.node_id, round_id=round_id))

    def prepare(
        self, round_id: int, is_open: Callable[[], bool], read: Signed[records.GlobalModel] | None = None
    ) -> Assignment | None:
        """Read the round's global record, unless that is `read` already, and fetch its files.

        Returns None if it has declined or is cut off.
        """
        with self._unless_unreachable(round_id):
            if signed := read or self.view.await_global_record(self.node.gateway, round_id, is_open):
                return self._accept(signed, is_open)
        return None

    def train(self, assignment: Assignment) -> Draft | Future[Draft]:
        """Train on the local data. The result may be a future, which the worker awaits without blocking."""
        started = time.monotonic()
        if self.view.task.secure and self.trainer.budget:
            # The same noise again gives nothing away, since it masks only one update in a round.
            repeats = self._mask_memory(assignment.round_id).repeats(assignment.global_tx_id)
            assignment = replace(assignment, repeats=repeats)
        self.trainer.begin_round(assignment)
        draft = self.trainer.fit(assignment)
        self.node.emit(CostMeasured(round_id=assignment.round_id, seconds_training=time.monotonic() - started))
        return draft

    def sit_out(self, global_record: records.GlobalModel) -> None:
        """Called in place of `train`, or when that was abandoned, in a round that it was drawn for."""

    def store(self, draft: Draft) -> dict[str, Any]:
        """Write the round's files, and store the client's state. Returns the fields of its record.

        It is `publish` that waits for the files to reach the disk, so that the next client can train meanwhile.
        """
        try:
            fields = self.make_record(draft, self.trainer.final_model(draft))
            self.state.keep(draft.assignment.round_id)
        except BaseException:
            self.node.store.sync()  # Nothing will be published.
            raise
        return fields

    def make_record(self, draft: Draft, model: Weights) -> dict[str, Any]:
        store, global_record = self.node.store, draft.assignment.global_record
        payload = self.trainer.reply(draft, model)
        return {
            "task_id": global_record.task_id,
            "round_id": global_record.round_id,
            "node_id": self.node.node_id,
            "role": "local",
            **draft.figures,
            **store.stage(model).fields,
            "base_sha256": global_record.sha256,
            **self._optional_fields(draft),
        } | ({"payload": store.stage(payload).ref.model_dump()} if payload else {})

    def offer(self, draft: Draft) -> Masking | None:
        """Under secure aggregation, in place of `store`: make ready to mask. Returns None if it has declined."""
        node, assignment, layout = self.node, draft.assignment, Layout(self.view.task)
        record, model = assignment.global_record, self.trainer.final_model(draft)
        self.trainer.reply(draft, model)
        self.state.keep(record.round_id)
        storage, provenance = self._mask_memory(record.round_id), self.trainer.provenance(assignment)
        try:
            # First, or a forked ledger could learn from its declines how it fares on any number of models.
            memory = storage.recall(assignment.global_tx_id, provenance)
            contribution = self.contribution(draft, model, layout)
        except (UnusableModel, RoundIsOver) as error:
            self.decline(record.round_id, getattr(error, "reason", "unavailable"), str(error))
            return None
        if contribution.clipped:
            node.emit(UpdateClipped(node_id=node.node_id, round_id=record.round_id, values=contribution.clipped))
        keys, places = self.view.roster.pinned_keys, self.view.roster.places
        peers = (c for c in record.cohort if c in places and (c == node.node_id or node.runtime.accepts_peer(keys[c])))
        places = {client: places[client] for client in peers}
        participant = Participant(
            node.node_id, layout, record.cohort, places, contribution, memory, storage, provenance
        )
        return Masking(node, self.view, participant, storage, self.make_key(draft, participant))

    def contribution(self, draft: Draft, model: Weights, layout: Layout) -> Contribution:
        return layout.contribution(model, draft.assignment.base, figures_to_mask(draft))

    def forget_secrets(self, round_id: int) -> None:
        """Erase the secrets for shares in earlier rounds, which a crash may have left."""
        forget_before(self._masking_folder, round_id)

    def _mask_memory(self, round_id: int) -> MaskMemory:
        return MaskMemory(self._masking_folder, round_id, self.node.store, Layout(self.view.task))

    @property
    def _masking_folder(self) -> Path:
        assert self._state_folder
        return masking_folder(self._state_folder.folder.parent, self.view.task_tx_id, self.node.node_id)

    def make_key(self, draft: Draft, participant: Participant) -> dict[str, Any]:
        return {
            "task_id": self.view.task_id,
            "round_id": draft.assignment.round_id,
            "node_id": self.node.node_id,
            "key": participant.public_key,
            **({"share_key": participant.share_key} if participant.share_key else {}),
            "task_tx_id": self.view.task_tx_id,
            "global_tx_id": draft.assignment.global_tx_id,
            "num_samples": draft.figures["num_samples"],
            "hyperparameters": draft.figures["hyperparameters"],
            "figures": list(participant.contribution.figures),
            **self._optional_fields(draft),
        }

    def _optional_fields(self, draft: Draft) -> dict[str, Any]:
        provenance = self.trainer.provenance(draft.assignment)
        fields = {"provenance": provenance and provenance.model_dump(), "held_out": self.scorer and self.scorer.rows}
        return {name: value for name, value in fields.items() if value}

    def publish(self, fields: dict[str, Any], round_id: int) -> None:
        """Sign and submit the record. If the contract refuses it, decline, so that the server need not wait."""
        self.node.store.sync()
        reported: dict[str, Any] = {name: fields.get(name) for name in _REPORTED}
        try:
            if self.view.task.secure:
                self.node.emit(KeyPublished(node_id=self.node.node_id, round_id=round_id))
                self._answer("maskKey", fields, round_id)
            else:
                self.node.emit(LocalModelPublished(**reported))
                self._answer("metadataPublish", fields, round_id)
        except Refusal as refusal:
            self.decline(round_id, "record-refused", f"the contract refused its record: {refusal}")

    def decline(self, round_id: int, reason: records.DeclineReason, detail: str) -> None:
        node_id = self.node.node_id
        self.node.emit(ClientDeclined(node_id=node_id, round_id=round_id, reason=reason, detail=detail))
        decline = records.Decline(task_id=self.view.task_id, node_id=node_id, round_id=round_id, reason=reason)
        self._answer("roundDecline", decline.model_dump(), round_id)

    def examine(self, call: records.WitnessCall) -> records.WitnessOutcome:
        """As a witness, try the transfer that failed for the server. Returns what it will sign."""
        return try_transfer(self.node, self.view, call)

    def _accept(self, signed: Signed[records.GlobalModel], is_open: Callable[[], bool]) -> Assignment | None:
        node, task, record = self.node, self.view.task, signed.record
        node.emit(ModelFound(node_id=node.node_id, **model_fields(record)))
        if reason := self._objection(record):
            self.decline(record.round_id, reason, _OBJECTIONS[reason])
            return None
        if is_too_large(record, task):
            self.decline(record.round_id, "too-large", f"the global model has {record.size} bytes")
            return None
        try:
            scored = self.scorer.take_model(record.sha256) if self.scorer else None
            contents = [scored] if scored else []
            for file, tensors in itertools.islice(files_of(record, task), len(contents), None):
                node.fetch(self.view, record, file, (copy := MemoryFile(file)).receive, is_open)
                contents.append(view_weights(copy.content, tensors))
        except UnusableModel as error:
            self.decline(record.round_id, error.reason, str(error))
            return None
        self.state.recall(record.round_id)
        last = self.trainer.unconfirmed_round
        was_used = last is not None and last < record.round_id and self.view.was_included(node.gateway, last)
        payload = contents[1] if record.payload else {}
        return Assignment(record, contents[0], payload, last if was_used else None, signed.tx_id)

    def _answer(self, method: str, fields: dict[str, Any], round_id: int) -> None:
        self.node.runtime.before_answering(self.node.node_id, round_id)
        try:
            with self._unless_unreachable(round_id):
                self.node.gateway.submit(method, fields)
        except Refusal as refusal:
            # A decline conflicts with the answer that this client gave before it was restarted.
            if refusal.reason != "closed-round" and (method, refusal.reason) != ("roundDecline", "conflict"):
                raise

    @contextmanager
    def _unless_unreachable(self, round_id: int) -> Iterator[None]:
        """Give up the round if the ledger cannot be reached. That is no reason to end the process's other clients."""
        try:
            yield
        except GatewayUnreachable as error:
            self.node.emit(GatewayLost(node_id=self.node.node_id, round_id=round_id, detail=str(error)))
