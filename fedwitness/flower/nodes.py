"""The trainer and the evaluator of a Flower app. Their `engine` is the `App`."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

from fedwitness.attacks.on_client import AttackedTrainer
from fedwitness.fl_nodes.learning.engine import Hyperparameters, Score, UnfitModel
from fedwitness.fl_nodes.learning.validation import validated
from fedwitness.fl_nodes.nodes.evaluation import Measurement, ServerEvaluator
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.fl_nodes.nodes.trainer import Assignment, Draft, Trainer
from fedwitness.fl_nodes.round_rules import publishable
from fedwitness.fl_nodes.weights import Weights, update_of

from ..errors import BadSetting

if TYPE_CHECKING:
    from .runtime.app import App


@dataclass(kw_only=True)
class AppTrainer(Trainer):
    """Has the ClientApp train, and signs only the figures that it gave."""

    state_folder: StateFolder

    def fit(self, assignment: Assignment) -> Draft:
        app, base, round_id = cast("App", self.engine), assignment.base, assignment.round_id
        tensors, asked = self.task.model.tensors, assignment.global_record.hyperparameters
        try:
            reply = app.train(self.node_id, round_id, base, asked, self.state_folder)
            trained = validated(reply.weights, base, tensors)
            if not (_is_number(reply.count) and reply.count >= 0 and float(reply.count).is_integer()):
                raise UnfitModel(f"its number of examples must be a whole number, not {reply.count!r:.60}")
        except (UnfitModel, BadSetting) as error:
            why = getattr(error, "problem", error)
            raise UnfitModel(f"in round {round_id}, the ClientApp of {self.node_id}: {why}") from error
        # Nothing trains through it, so it needs no settings. It adds the buffers to an update.
        training = self.new_training(assignment, cast(Hyperparameters, None), int(reply.count))
        training.trained = trained = {t.name: trained[t.name].astype(t.dtype, copy=False) for t in tensors}
        figures = dict.fromkeys(("training_accuracy", "test_accuracy", "base_accuracy")) | {
            "num_samples": int(reply.count),
            "training_loss": publishable(float(reply.loss)) if _is_number(reply.loss) else None,
            "hyperparameters": asked,
        }
        return Draft(assignment, training, self._defended(update_of(trained, base, tensors), assignment), figures)


@dataclass(kw_only=True)
class AttackedAppTrainer(AttackedTrainer, AppTrainer):
    """Runs `attack_after_training` on what the ClientApp trained."""


class AppEvaluator(ServerEvaluator):
    """Scores each global model by the app's own evaluation, on the server and on the clients."""

    def measure(self, weights: Weights, round_id: int, is_last: bool) -> Measurement:
        app, started = cast("App", self.engine), time.monotonic()
        if not is_last and round_id % self.evaluate_every:
            return Measurement(Score(), {}, 0)
        try:
            on_server, on_clients = map(_numbers, app.evaluate(round_id, weights, self.state.state_folder))
        except BadSetting as error:
            raise UnfitModel(f"after round {round_id}, {error.problem}") from error
        accuracy = on_server.pop("accuracy") if 0 <= on_server.get("accuracy", -1) <= 1 else None
        score = Score(accuracy, on_server.pop("loss", None))
        columns: dict[str, float | None] = {f"server_{name}": value for name, value in on_server.items()}
        columns |= {f"clients_{name}": value for name, value in on_clients.items()}
        return Measurement(score, columns, time.monotonic() - started)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    # A function of the earlier API may return a tensor or an array that holds one number.
    plain = {name: _unwrapped(value) for name, value in figures.items()}
    return {name: float(value) for name, value in plain.items() if _is_number(value)}


def _unwrapped(value: Any) -> Any:
    if not hasattr(value, "shape") or math.prod(value.shape) != 1:
        return value
    return value.item() if hasattr(value, "item") else value.numpy().item()  # TensorFlow's tensors have no `item`.
