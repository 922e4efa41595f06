"""A client: it finds the round's global model, trains on its own data, and publishes what it made."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.client import CutOff

from ..data.samples import Samples
from ..defenses.base import Defense
from ..defenses.pipeline import RuleFailed
from ..exchange.mirrors import MirrorFallback
from ..exchange.routes import Holder
from ..learning.engine import Engine, Hyperparameters, UnfitModel
from ..randomness import generator, seed_libraries
from ..weights import UnusableModel, Weights, flatten, load_weights, unflatten
from .node import Node, describe
from .state import StateStore
from .task_view import TaskView
from .training import Training

Willing = Callable[[records.GlobalModel], bool]


@dataclass(frozen=True)
class Assignment:
    """A round that a client has agreed to, with the global model in hand."""

    opening: records.GlobalModel
    base: Weights


@dataclass(frozen=True)
class Draft:
    """A trained model that is not stored yet, since colluders may still change its update."""

    assignment: Assignment
    training: Training
    update: Weights
    figures: dict[str, Any]


@dataclass(frozen=True)
class Client:
    node: Node
    view: TaskView
    engine: Engine
    load_data: Callable[[], tuple[Samples, Samples]]
    willing: Willing
    seed: int
    defenses: Sequence[Defense] = ()
    state_store: StateStore = field(default_factory=StateStore)
    #: What its privacy noise is drawn from, if not from `seed`.
    secret: str | None = None
    on_answering: Callable[[int], None] = lambda round_id: None

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        is_owner = caller.public_key == self.view.task.public_key
        return self.node.offered(sha256, caller.node_id) if is_owner else None

    @property
    def holder(self) -> Holder:
        node, owner = self.node, self.view.task.node_id
        answer = partial(
            MirrorFallback(node.line, node.exchange, self.view).answer, lambda sha256: node.offered(sha256, owner)
        )
        return Holder(node.line.signer, self.file_for, answer)

    def join(self) -> None:
        held = len(self.load_data()[0])
        claimed = self.node.hooks.join(held)
        try:
            self.view.join(self.node.line, claimed, self.node.address)
        except Refusal:
            if claimed == held:
                raise
            # A liar that is refused does not give up its seat.
            self.view.join(self.node.line, held, self.node.address)

    def prepare(self, round_id: int, is_open: Callable[[], bool]) -> Assignment | None:
        """The part of a round that waits on the network. Without an assignment, it has declined or is cut off."""
        with self._unless_cut_off(round_id):
            if opening := self.view.global_model(self.node.line, round_id, is_open):
                return self._accept(opening, is_open)
        return None

    def _accept(self, opening: records.GlobalModel, is_open: Callable[[], bool]) -> Assignment | None:
        node, task, round_id = self.node, self.view.task, opening.round_id
        node.report("metadataGet", node_id=node.node_id, **describe(opening))
        if not self.willing(opening):
            self._decline(round_id, "by-choice", "it chose not to take part")
        elif opening.size > task.max_model_size:
            self._decline(round_id, "too-large", f"the global model has {opening.size} bytes")
        else:
            try:
                with node.store.scratch() as path:
                    node.fetch(self.view, opening, path, is_open)
                    return Assignment(opening, load_weights(path, task.model.tensors))
            except UnusableModel as error:
                self._decline(round_id, error.reason, str(error))
        return None

    def train(self, assignment: Assignment) -> Draft:
        """The engine may be shared, so one client at a time does this."""
        node, engine, started = self.node, self.engine, time.monotonic()
        base, round_id = assignment.base, assignment.opening.round_id
        self.state_store.recall(round_id)
        own_samples, test_samples = self.load_data()
        asked = Hyperparameters.read(assignment.opening.hyperparameters)

        samples = node.hooks.data(own_samples, round_id, base)
        settings = node.hooks.hyperparameters(asked, round_id, base)
        engine.set_parameters(base)
        before = engine.evaluate(test_samples)
        rng = partial(generator, self.seed, round_id, node.node_id, "training")
        training = Training(engine, base, self.view.task.model.tensors, settings, rng())
        scored = 0

        def train(
            samples: Samples, hyperparameters: Hyperparameters | None = None, start: Weights | None = None
        ) -> Weights:
            nonlocal scored
            update = training(samples, hyperparameters, start)
            scored = 0 if training.score.accuracy is None else len(samples)
            return update

        try:
            update, score = node.hooks.training(samples, train, settings, round_id, base), training.score
            if scored != len(samples):  # An attack trained in its own way, and claims what plain training gives.
                engine.set_parameters(base)
                score = engine.train(samples, asked, rng())
        except UnfitModel as error:
            raise UnfitModel(f"in round {round_id}, the model of {node.node_id}: {error}") from error
        # The test accuracy is that of the trained model: an attacker does not report its own damage.
        figures = {
            "num_samples": min(len(samples), len(own_samples)),
            "training_accuracy": score.accuracy,
            "test_accuracy": engine.evaluate(test_samples).accuracy,
            "training_loss": _publishable(score.loss),
            "hyperparameters": asked.published(),
            "base_accuracy": before.accuracy,
        }
        update = node.hooks.update(self._defended(update, round_id), round_id, base)
        node.report("phase", round_id=round_id, seconds_training=time.monotonic() - started)
        return Draft(assignment, training, update, figures)

    def store(self, draft: Draft, update: Weights) -> dict[str, Any]:
        """Stores the model, and gives its record."""
        node, opening, base = self.node, draft.assignment.opening, draft.assignment.base
        stored = node.store.save(model := draft.training.model(update))
        node.offer(stored.sha256, opening.node_id, model, node.hooks.serve_local(model, opening.round_id, base))
        fields = {
            "task_id": opening.task_id,
            "round_id": opening.round_id,
            "node_id": self.node.node_id,
            "role": "local",
            **draft.figures,
            **stored.fields,
            "base_sha256": opening.sha256,
        }
        fields = node.hooks.record(fields, opening.round_id, base)
        self.state_store.keep(opening.round_id)
        return fields

    def publish(self, fields: dict[str, Any], round_id: int) -> None:
        try:
            self.node.report("metadataPublish", **{name: fields.get(name) for name in _REPORTED})
            self._answer("metadataPublish", fields, round_id)
        except Refusal as refusal:
            self._decline(round_id, "record-refused", f"the contract refused its record: {refusal}")
            return
        # An old record passes as a retry, and would leave the server waiting for this round's.
        if (fields["task_id"], fields["round_id"]) != (self.view.task_id, round_id):
            self._decline(round_id, "record-refused", f"its record was not for round {round_id}")

    def _defended(self, update: Weights, round_id: int) -> Weights:
        tensors = self.view.task.model.tensors
        for n, defense in enumerate(self.defenses):
            rng = generator(self.secret or self.seed, round_id, self.node.node_id, f"secret/{n}")
            seed_libraries(generator(self.secret or self.seed, round_id, self.node.node_id, f"libraries/{n}"))
            try:
                with np.errstate(all="ignore"):
                    given = flatten(update, tensors)
                    update = unflatten(np.reshape(defense.on_client(given, rng), given.shape), tensors)
            except (Exception, SystemExit) as error:
                name = type(defense).__name__
                raise RuleFailed(f"{name} failed in on_client: {type(error).__name__}: {error}") from error
        return update

    def _decline(self, round_id: int, reason: records.DeclineReason, detail: str) -> None:
        node_id = self.node.node_id
        self.node.report("roundDecline", node_id=node_id, round_id=round_id, reason=reason, detail=detail)
        decline = records.Decline(task_id=self.view.task_id, node_id=node_id, round_id=round_id, reason=reason)
        self._answer("roundDecline", decline.model_dump(), round_id)

    def _answer(self, method: str, fields: dict[str, Any], round_id: int) -> None:
        self.on_answering(round_id)
        try:
            with self._unless_cut_off(round_id):
                self.node.line.submit(method, fields)
        except Refusal as refusal:
            # A decline conflicts with the answer that this client gave before it was restarted.
            if refusal.reason != "closed-round" and (method, refusal.reason) != ("roundDecline", "conflict"):
                raise

    @contextmanager
    def _unless_cut_off(self, round_id: int) -> Iterator[None]:
        """One client that cannot reach the ledger is absent. That is no reason to end the others of its process."""
        try:
            yield
        except CutOff as error:
            self.node.report("cut-off", node_id=self.node.node_id, round_id=round_id, detail=str(error))


_REPORTED = ("node_id", "round_id", "role", "sha256", "size", "training_accuracy", "test_accuracy")


def _publishable(loss: float | None) -> float | None:
    """A diverged loss has no place in JSON."""
    return loss if loss is not None and abs(loss) <= records.MAX_NUMBER else None
