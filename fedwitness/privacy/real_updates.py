"""Finds the update that a client really made, for scoring and for a member's knowledge of itself."""

import copy
from pathlib import Path

from safetensors.numpy import load_file, save_file

from fedwitness.attacks.base import UPDATE_HOOKS
from fedwitness.fl_nodes.defenses.base import has_step
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.learning.engine import Engine
from fedwitness.fl_nodes.nodes.trainer import Assignment, Trainer
from fedwitness.fl_nodes.parts import has_state
from fedwitness.fl_nodes.weights import Weights

from ..experiment.experiment import Experiment
from ..runs.timeline import Timeline
from .observing import difference

#: Under these hooks, what a client added to a sum is not what honest training gives again.
ALTERING_HOOKS = (*UPDATE_HOOKS, "attack_vector", "attack_shown_settings")


class RealUpdates:
    """Reads a client's model or, as secure aggregation stores none, trains it again. `scratch` keeps the results."""

    def __init__(self, experiment: Experiment, timeline: Timeline, engine: Engine, scratch: Path) -> None:
        self._experiment = experiment
        self._timeline = timeline
        self._engine = engine
        self._scratch = scratch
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
        trainer = self._trainers.get(client) or self._trainers.setdefault(client, self._new_trainer(client))
        remembers = any(map(has_state, (trainer.algorithm, *trainer.defenses)))
        for earlier in self._timeline.rounds[:number] if remembers else [one]:
            if client in earlier.keys and not (path := self._path(client, earlier.number)).exists():
                save_file(self._train(trainer, earlier), path)
        return load_file(self._path(client, number))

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
