"""Finds the update that a client really made, for scoring and for a member's knowledge of itself."""

import copy
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from fedwitness.attacks.base import CLIENT_HOOKS, SERVER_HOOKS, UPDATE_HOOKS
from fedwitness.fl_nodes.algorithms.secure.encoding import SCALE
from fedwitness.fl_nodes.algorithms.secure.sums import open_sums
from fedwitness.fl_nodes.defenses.base import has_step
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.learning.engine import Engine
from fedwitness.fl_nodes.model_file import load_weights
from fedwitness.fl_nodes.nodes.trainer import Assignment, Trainer
from fedwitness.fl_nodes.parts import has_state
from fedwitness.fl_nodes.weights import Weights, flatten

from ..experiment.experiment import Experiment
from ..runs.timeline import Timeline
from .observing import client_weights, difference

#: Under these hooks, what a client added to a sum is not what honest training gives again.
ALTERING_HOOKS = (*UPDATE_HOOKS, "attack_vector", "attack_shown_settings")


class RealUpdates:
    """Reads a client's model or, as secure aggregation stores none, trains it again. `scratch` keeps the results."""

    def __init__(self, experiment: Experiment, timeline: Timeline, engine: Engine, scratch: Path) -> None:
        self._experiment = experiment
        self._timeline = timeline
        self._engine = engine
        self._scratch = scratch
        self._is_checked = False
        self._trainers: dict[str, Trainer] = {}

    def __call__(self, client: str, number: int) -> Weights:
        one = self._timeline.round(number)
        if client in one.models:
            model = self._timeline.load(one.models[client].record.sha256, client)
            return difference(model, self._start_of(one), self._timeline.task)
        if client not in one.keys:
            raise ValueError(f"{client} made no update in round {number}")
        if any(client in campaign.targets for campaign in self._experiment.campaigns_with(ALTERING_HOOKS)):
            raise ValueError(f"{client} is under attack, so its update cannot be trained again")
        self._check_once(client, one)
        trainer = self._trainers.get(client) or self._trainers.setdefault(client, self._new_trainer(client))
        remembers = any(map(has_state, (trainer.algorithm, *trainer.defenses)))
        for earlier in self._timeline.rounds[:number] if remembers else [one]:
            if client in earlier.keys and not (path := self._path(client, earlier.number)).exists():
                save_file(self._train(trainer, earlier), path)
        return load_file(self._path(client, number))

    def _check_once(self, client: str, one: Round) -> None:
        """Raise ValueError unless the updates of one sum, trained again, add up to it. Active attacks may alter it."""
        if self._is_checked or self._experiment.campaigns_with((*CLIENT_HOOKS, *SERVER_HOOKS, *ALTERING_HOOKS)):
            return
        task, load = self._timeline.task, self._timeline.file
        assert task.secure
        sums = open_sums(task, one, lambda sha256, maker, tensors: load_weights(load(sha256, maker), tensors))
        if not (group := next((group for group in sums if client in group.clients), None)):
            return
        self._is_checked, weights, clip = True, client_weights(task, one, group.clients), task.secure.clip
        total = sum(w * flatten(self(c, one.number), task.model.tensors).clip(-clip, clip) for c, w in weights.items())
        mean = group.update()
        rounding = len(one.keys) * clip / SCALE * sum(client_weights(task, one, [*one.keys]).values())
        if np.abs(total - sum(weights.values()) * mean).max() > rounding + 1e-3 * np.abs(total).max():
            raise ValueError(f"round {one.number} gave other updates when it was trained again, so none can be trusted")

    def _path(self, client: str, number: int) -> Path:
        return self._scratch / f"{client}.{number}"

    def _start_of(self, one: Round) -> Weights:
        return self._timeline.load(one.global_record.record.sha256, one.global_record.record.node_id)

    def _new_trainer(self, client: str) -> Trainer:
        experiment = self._experiment
        data, share, rules = experiment.data, experiment.shares[client], copy.deepcopy(experiment.rules)
        return Trainer(
            client,
            self._timeline.task,
            self._engine,
            lambda: (data.train[share.train], data.test[share.test]),
            experiment.scenario.seed,
            rules.algorithm,
            [defense for defense in rules.defenses if has_step(defense, "on_client")],
            experiment.noise_seed,
        )

    def _train(self, trainer: Trainer, one: Round) -> Weights:
        start, last = self._start_of(one), trainer.unconfirmed_round
        was_used = last is not None and trainer.node_id in self._timeline.round(last).included
        trainer.begin_round(assignment := Assignment(one.global_record.record, start, {}, last if was_used else None))
        draft = trainer.fit(assignment)
        trainer.reply(draft, model := draft.training.model(draft.update))
        return {name: delta.copy(order="C") for name, delta in difference(model, start, self._timeline.task).items()}
