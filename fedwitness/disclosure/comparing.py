"""Compares what a client signed in a round with what its training gives when it is replayed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.secure.encoding import Layout
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.model_file import digest_of_weights, load_weights
from fedwitness.fl_nodes.nodes.secure_client import figures_to_mask
from fedwitness.fl_nodes.nodes.trainer import Assignment, Trainer
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from ..auditing.commitments import Answer
from ..auditing.context import AuditContext
from ..auditing.replays import CannotReplay
from ..auditing.rounding import as_doubles
from .masks import check_masks

_FIGURES = (
    "num_samples",
    "hyperparameters",
    "training_accuracy",
    "training_loss",
    "base_accuracy",
    "test_accuracy",
    "base_score",
    "test_score",
)


@dataclass(frozen=True)
class Replayed:
    """The result of training one round again."""

    base: Weights
    model: Weights
    sha256: str
    payload_sha256: str | None
    figures: dict[str, Any]
    figures_to_mask: dict[str, Any]

    @classmethod
    def of(cls, trainer: Trainer, assignment: Assignment) -> "Replayed":
        """Take the steps that a client takes, in a round that its trainer has begun."""
        draft = trainer.fit(assignment)
        payload = trainer.reply(draft, model := trainer.final_model(draft))
        digests = digest_of_weights(model), digest_of_weights(payload) if payload else None
        return cls(assignment.base, model, *digests, draft.figures, figures_to_mask(draft))

    def equals(self, other: "Replayed") -> bool:
        return (self.sha256, self.payload_sha256, self.figures) == (other.sha256, other.payload_sha256, other.figures)


def differences(
    answer: Answer, replayed: Replayed, round: Round, mask_secret: str | None, context: AuditContext
) -> dict[str, str]:
    """Return what the client signed that the replay does not give, in words, by the code of its proof."""
    if isinstance(answer, records.MaskKey):
        return _masked_differences(answer, replayed, round, mask_secret, context)
    found = {}
    if answer.sha256 != replayed.sha256:
        found["wrong-update"] = (
            f"the model {answer.sha256[:12]}, where the replay gives {replayed.sha256[:12]}"
            + _distance(answer, replayed, context)
        )
    elif (answer.payload and answer.payload.sha256) != replayed.payload_sha256:
        found["wrong-update"] = "another payload than the replay gives"
    # After another update, other figures would say nothing more.
    elif wrong := _wrong_figures(answer, replayed):
        found["wrong-claim"] = wrong
    return found


def _masked_differences(
    key: records.MaskKey, replayed: Replayed, round: Round, secret: str | None, context: AuditContext
) -> dict[str, str]:
    """Raises `CannotReplay` if nothing is known to differ, but a vector cannot be checked."""
    try:
        contribution = Layout(context.task).contribution(replayed.model, replayed.base, replayed.figures_to_mask)
    except UnusableModel as fault:
        return {
            "wrong-update": f"an offer of its update, where the replay gives one that no sum holds ({fault.reason})"
        }
    checks = check_masks(context.task, round, key.node_id, secret, contribution, context.file)
    found = {
        "wrong-claim" if check.has_right_update else "wrong-update": check.reason
        for check in reversed(checks)
        if check.matches is False
    }
    if wrong := _wrong_figures(key, replayed):
        found["wrong-claim"] = wrong
    elif key.figures != (names := list(contribution.figures)):
        found["wrong-claim"] = f"that it has the figures {key.figures}, where the replay gives {names}"
    if found:
        return found
    if unknown := next((check.reason for check in checks if check.matches is None), None):
        raise CannotReplay(unknown)
    if not checks and key.node_id in round.included:
        raise CannotReplay("the server included its update, but the ledger holds no masked vector of it")
    return {}


def _wrong_figures(answer: Answer, replayed: Replayed) -> str:
    pairs = ((name, getattr(answer, name), replayed.figures.get(name)) for name in _FIGURES if hasattr(answer, name))
    return "; ".join(f"{name} {one}, where the replay gives {other}" for name, one, other in pairs if one != other)


def _distance(answer: records.LocalModel, replayed: Replayed, context: AuditContext) -> str:
    """Say how far apart the two models are, if the folder has the client's."""
    if not (file := context.file(answer.sha256, answer.node_id)):
        return ""
    try:
        signed = load_weights(file, context.task.model.tensors)
    except UnusableModel:
        return ""

    def apart(other: Weights) -> float:
        squares = (
            np.square(as_doubles(values) - as_doubles(other[name])).sum() for name, values in replayed.model.items()
        )
        return float(np.sqrt(sum(squares)))

    with np.errstate(all="ignore"):
        length = apart(replayed.base)
        return (
            f", at a distance of {apart(signed) / length:.2g} times the update's length" if 0 < length < np.inf else ""
        )
