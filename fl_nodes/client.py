"""A client: it finds the round's global model, trains on its own data, and publishes what it made."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.envelope import Identity
from fedwitness.chaincode.refusal import Refusal

from .data.samples import Samples
from .learning.engine import Engine, Hyperparameters
from .node import Node, describe
from .randomness import generator
from .task_view import TaskView
from .weights import UnusableModel, Weights, load_weights, update_of, with_update

Willing = Callable[[records.GlobalModel], bool]


@dataclass(frozen=True)
class Assignment:
    """A round that a client has agreed to, with the global model in hand."""

    opening: records.GlobalModel
    base: Weights


@dataclass(frozen=True)
class Client:
    node: Node
    view: TaskView
    engine: Engine
    load_data: Callable[[], tuple[Samples, Samples]]
    willing: Willing
    seed: int

    def file_for(self, sha256: str, caller: Identity) -> Path | None:
        return self.node.store.path(sha256) if caller.public_key == self.view.task.public_key else None

    def join(self) -> None:
        self.view.join(self.node.line, len(self.load_data()[0]), self.node.address)

    def prepare(self, round_id: int) -> Assignment | None:
        """The part of a round that waits on the network. Without an assignment, the round is declined."""
        node, task = self.node, self.view.task
        opening = self.view.global_model(node.line, round_id)
        node.report("metadataGet", node_id=node.node_id, **describe(opening))
        if not self.willing(opening):
            self._decline(round_id, "by-choice", "it chose not to take part")
        elif opening.size > task.max_model_size:
            self._decline(round_id, "too-large", f"the global model has {opening.size} bytes")
        else:
            try:
                with node.store.scratch() as path:
                    node.fetch(self.view, opening, path)
                    return Assignment(opening, load_weights(path, task.model.tensors))
            except UnusableModel as error:
                self._decline(round_id, error.reason, str(error))
        return None

    def compute(self, assignment: Assignment) -> dict[str, Any]:
        """Trains, stores the model, and gives its record. The engine may be shared: one at a time."""
        return self.node.hooks.record(self._train(assignment), assignment.opening.round_id, assignment.base)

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

    def _train(self, assignment: Assignment) -> dict[str, Any]:
        node, engine, tensors = self.node, self.engine, self.view.task.model.tensors
        opening, base, round_id = assignment.opening, assignment.base, assignment.opening.round_id
        own_samples, test_samples = self.load_data()
        asked = Hyperparameters.read(opening.hyperparameters)

        samples = node.hooks.data(own_samples, round_id, base)
        settings = node.hooks.training(asked, round_id, base)
        engine.set_parameters(base)
        before = engine.evaluate(test_samples)
        training = engine.train(samples, settings, generator(self.seed, round_id, node.node_id, "training"))
        trained = engine.get_parameters()
        update = node.hooks.update(update_of(trained, base, tensors), round_id, base)
        # The test accuracy is that of the trained model: an attacker does not report its own damage.
        after = engine.evaluate(test_samples)
        stored = node.store.save(with_update(base, update, trained, tensors))
        return {
            "task_id": opening.task_id,
            "round_id": round_id,
            "node_id": node.node_id,
            "role": "local",
            "num_samples": min(len(samples), len(own_samples)),
            "training_accuracy": training.accuracy,
            "test_accuracy": after.accuracy,
            "training_loss": _publishable(training.loss),
            "hyperparameters": asdict(asked),
            **stored.fields,
            "base_sha256": opening.sha256,
            "base_accuracy": before.accuracy,
        }

    def _decline(self, round_id: int, reason: records.DeclineReason, detail: str) -> None:
        node_id = self.node.node_id
        self.node.report("roundDecline", node_id=node_id, round_id=round_id, reason=reason, detail=detail)
        decline = records.Decline(
            task_id=self.view.task_id, node_id=node_id, round_id=round_id, reason=reason
        )
        self._answer("roundDecline", decline.model_dump(), round_id)

    def _answer(self, method: str, fields: dict[str, Any], round_id: int) -> None:
        try:
            self.node.line.submit(method, fields)
        except Refusal as refusal:
            if refusal.reason != "closed-round":
                raise
            self.node.report("late", node_id=self.node.node_id, round_id=round_id)


_REPORTED = ("node_id", "round_id", "role", "sha256", "size", "training_accuracy", "test_accuracy")


def _publishable(loss: float | None) -> float | None:
    """A diverged loss has no place in JSON."""
    return loss if loss is not None and abs(loss) <= records.MAX_NUMBER else None
