"""A compromised client: an honest one that calls the attacks' hooks in its steps."""

import copy
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode.records import GlobalModel, WitnessCall, WitnessOutcome
from fedwitness.chaincode.refusal import Refusal
from fedwitness.fl_nodes.algorithms.secure.client import Participant
from fedwitness.fl_nodes.algorithms.secure.encoding import FIGURES, Contribution, Layout
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters, Loss
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.secure_client import Masking
from fedwitness.fl_nodes.nodes.trainer import Assignment, Draft, Trainer, Training
from fedwitness.fl_nodes.parts import Parts
from fedwitness.fl_nodes.weights import UnusableModel, Weights

from .base import CLIENT_HOOKS, UPDATE_HOOKS, TrainingContext
from .checks import as_fields, as_samples, as_served, as_update, require
from .collusion import Collusion
from .on_nodes import NodeAttacks
from .on_secure_client import AttackedMasking, as_key_fields, forced_into_range


@dataclass(kw_only=True)
class AttackedTrainer(Trainer):
    """Calls the hooks on a client's data, training and update."""

    has_hooks = True

    attacks: NodeAttacks

    @property
    def parts(self) -> Parts:
        return self.attacks.parts | super().parts

    def fit(self, assignment: Assignment) -> Draft:
        """Train, and then run `attack_after_training`. The figures are from before it, as an attacker would claim."""
        draft, base = super().fit(assignment), assignment.base
        check = partial(as_update, base)
        return replace(
            draft, update=self.attacks.run("attack_after_training", draft.update, check, assignment.round_id, base)
        )

    def train(self, assignment: Assignment, samples: Samples, asked: Hyperparameters) -> tuple[Training, Weights, int]:
        run, held = partial(self.attacks.run, round_id=assignment.round_id, base=assignment.base), len(samples)
        samples = run("attack_data", samples, partial(as_samples, samples, self.attacks.model.data))
        settings = run("attack_hyperparameters", asked, partial(require, Hyperparameters))
        training = self.new_training(assignment, settings, min(len(samples), held))
        update, is_scored = self._train_in_its_place(assignment, samples, training)
        if not is_scored:  # It trained in its own way, and claims what plain training gives.
            plain = self.new_training(assignment, asked, len(samples))
            plain(samples)
            training.score = plain.score
        return training, update, min(len(samples), held)

    def _train_in_its_place(self, assignment: Assignment, samples: Samples, training: Training) -> tuple[Weights, bool]:
        """Return the update of the first attack that gives one, and whether its last training was on all samples."""
        is_scored, count = False, len(samples)

        def train(
            samples: Samples,
            hyperparameters: Hyperparameters | None = None,
            start: Weights | None = None,
            *,
            loss: Loss | None = None,
        ) -> Weights:
            nonlocal is_scored
            update = training(samples, hyperparameters, start, loss=loss)
            is_scored = training.score.loss is not None and len(samples) == count and loss is None
            return update

        def check(result: object) -> Weights | None:
            return None if result is None else as_update(assignment.base, result)

        for campaign, fields in self.attacks.context_fields("attack_training", assignment.round_id, assignment.base):
            context = TrainingContext(**fields, train=train, hyperparameters=training.context.hyperparameters)
            if (update := campaign.call("attack_training", copy.deepcopy(samples), context, check)) is not None:
                self.attacks.report_act(campaign, "attack_training", context)
                if context.model.was_run:
                    self.engine.set_parameters(training.trained)
                return update, is_scored
        return train(samples), is_scored or not len(samples)


class AttackedClient(Client):
    """Calls the hooks on what a client signs and serves.

    With `collusion` and no attack of its own, it is an honest client whose updates the colluders are shown.
    """

    def __init__(self, *args: Any, attacks: NodeAttacks, collusion: Collusion | None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._attacks = attacks
        self._collusion = collusion
        assert self._state_folder
        # On disk, since a witness may ask for a file as soon as a run resumes.
        self._served_folder = self._state_folder.folder.with_name("served") / self.view.task_tx_id / self.node.node_id

    def own_file(self, sha256: str) -> Path | None:
        try:
            instead = (self._served_folder / sha256).read_text("ascii")
        except FileNotFoundError:
            return super().own_file(sha256)
        return super().own_file(instead) if instead else None

    def join(self) -> None:
        held = len(self.trainer.load_data()[0])
        if (claimed := self._attacks.claimed_samples(held)) != held:
            try:
                return self.join_with(claimed)
            except Refusal:
                pass  # It then joins with its true count.
        return super().join()

    def train(self, assignment: Assignment) -> Draft | Future[Draft]:
        draft = super().train(assignment)
        if not (self._collusion and isinstance(draft, Draft)):
            return draft
        return self._collusion.submit(self.node.node_id, assignment.global_record, draft) or draft

    def sit_out(self, global_record: GlobalModel) -> None:
        if self._collusion:
            self._collusion.submit(self.node.node_id, global_record, None)

    def make_record(self, draft: Draft, model: Weights) -> dict[str, Any]:
        fields, base = super().make_record(draft, model), draft.assignment.base
        run = partial(self._attacks.run, round_id=draft.assignment.round_id, base=base)
        self._serve(fields["sha256"], model, run("attack_serve_local", model, partial(as_served, base)))
        return dict(run("attack_record", fields, as_fields, members=self.view.members()))

    def offer(self, draft: Draft) -> Masking | None:
        masking, round_id = super().offer(draft), draft.assignment.round_id
        if not (masking and self._attacks.has_any(CLIENT_HOOKS, round_id)):
            return masking
        attacked = AttackedMasking(masking, round_id, self._attacks, self._serve, self.state)
        return attacked if attacked.sends_key() else None

    def contribution(self, draft: Draft, model: Weights, layout: Layout) -> Contribution:
        """Clip an attacker's update to what a sum can hold, where an honest client would decline."""
        try:
            return super().contribution(draft, model, layout)
        except UnusableModel as error:
            if error.reason == "wrong-shape" or not self._attacks.has_any(UPDATE_HOOKS, draft.assignment.round_id):
                raise
            return forced_into_range(layout, model, draft.assignment.base, draft.figures)

    def make_key(self, draft: Draft, participant: Participant) -> dict[str, Any]:
        """Run `attack_record` on the key's fields and on the figures, which are masked and not signed."""
        assignment, honest = draft.assignment, participant.contribution
        fields = super().make_key(draft, participant) | {name: honest.figures.get(name) for name in FIGURES}
        del fields["figures"]
        run = partial(self._attacks.run, round_id=assignment.round_id, base=assignment.base)
        fields = dict(run("attack_record", fields, as_key_fields, members=self.view.members()))
        figures = {name: value for name in FIGURES if (value := fields.pop(name, None)) is not None}
        participant.contribution = replace(honest, figures=figures)
        return fields | {"figures": list(figures)}

    def publish(self, fields: dict[str, Any], round_id: int) -> None:
        super().publish(fields, round_id)
        # An old record passes as a retry, and would leave the server waiting for this round's.
        if (fields.get("task_id"), fields.get("round_id")) != (self.view.task_id, round_id):
            self.decline(round_id, "record-refused", f"its record was not for round {round_id}")

    def examine(self, call: WitnessCall) -> WitnessOutcome:
        return self._attacks.reported_outcome(super().examine(call), call)

    def _serve(self, sha256: str, signed: Weights, served: Weights | None) -> None:
        """From now on, answer a request for the signed file with `served`."""
        if served is signed:
            (self._served_folder / sha256).unlink(missing_ok=True)
        else:
            self._served_folder.mkdir(parents=True, exist_ok=True)
            (self._served_folder / sha256).write_text(self.node.store.save(served).sha256 if served else "", "ascii")
