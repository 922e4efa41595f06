"""Aggregates any of a round's stored models and scores the result, as the server would have."""

import copy
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedwitness.chaincode.records import in_node_order
from fedwitness.fl_nodes.defenses.base import RuleFailed
from fedwitness.fl_nodes.defenses.round_data import Outcome
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.model_file import digest_of_weights
from fedwitness.fl_nodes.nodes.evaluation import ServerEvaluator
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.strategy import Rules, Strategy

from ..errors import BadSetting, InputError, RunFailed
from ..experiment.experiment import UnforkedExperiment
from ..experiment.nodes import build_evaluator, task_model
from ..runs.timeline import Timeline
from ..scenarios.loading import Origin
from ..scenarios.own_code import own_plug_ins
from ..scenarios.schema import Scenario
from ..simulation.repair import require_same_experiment
from .secure_groups import open_groups


class Reaggregator:
    """Aggregates stored models again. Creating one loads the data and the model, and holds them to the ledger."""

    def __init__(self, scenario: Scenario, label: str, timeline: Timeline) -> None:
        self.scenario, self.origin = scenario, Origin(label, ())
        self._timeline = timeline
        try:
            self._experiment = UnforkedExperiment(scenario, ignore, timeline.folder)
            require_same_experiment(timeline, self._experiment, self._experiment.data_sha256)
        except BadSetting as error:
            raise self.origin.blame(error) from None
        self._strategy, self._replayed = self._fresh_strategy(), 0

    def evaluate(self, one: Round, clients: list[str], mean: bool) -> dict[str, Any]:
        """Aggregate these clients' models by the task's rules, or as their plain `mean`, and score the result."""
        task = self._timeline.task
        groups = open_groups(self._timeline, one)
        if lacking := in_node_order(set(clients).difference(one.models, *groups.values())):
            lack = "is in no open sum of" if task.secure else "published no model in"
            raise InputError(f"{lacking[0]} {lack} round {one.number}")
        if not clients:
            raise InputError(f"no {'open sum' if task.secure else 'model'} of round {one.number} is left to aggregate")
        try:
            outcome = self._aggregate(one, clients, mean)
            if outcome.weights is None:
                raise InputError(f"the rules would leave the model unchanged: {outcome.why_skipped}. Try the mean.")
            measured = self._evaluator.measure(outcome.weights, one.number, is_last=True)
        except RuleFailed as error:
            raise error.__cause__ if isinstance(error.__cause__, InputError) else RunFailed(str(error)) from None
        rules = (task.algorithm, *task.defenses, task.aggregator, task.server_optimizer)
        included = [client for client in clients if client not in outcome.excluded]
        return {
            "rule": "mean" if mean else ", ".join(rule.name for rule in rules if rule),
            "included": included,
            "groups": [name for name, summed in groups.items() if summed[0] in included],
            "excluded": outcome.excluded,
            "sha256": digest_of_weights(outcome.weights),
            "accuracy": measured.score.accuracy,
            "loss": measured.score.loss,
            "metric": task.metric,
            "score": measured.score.of(task.metric),
            "metrics": {**measured.score.metrics, **measured.columns},
        }

    @cached_property
    def _evaluator(self) -> ServerEvaluator:
        task, folder = self._timeline.task, self._timeline.folder
        model, state = task_model(self._experiment, task, folder.nodes), None
        if os.access(folder.memory, os.R_OK):  # What the attacks learned, for their `measure`. It is only read.
            # Only a user who gave the folder's own scenario has vouched for the folder.
            is_trusted = Path(self.origin.label).resolve() == folder.scenario.resolve()
            state = StateFolder(folder.memory, is_trusted and bool(own_plug_ins(self.scenario)))
        return replace(build_evaluator(self._experiment, task, model, state), state=StateStore())

    def _aggregate(self, one: Round, clients: list[str], mean: bool) -> Outcome:
        task = self._timeline.task
        if mean:
            secure = task.secure and task.secure.model_copy(update={"max_norm": None})
            plain = {"defenses": [], "server_learning_rate": 1.0, "secure": secure}
            strategy = Strategy(task.model_copy(update=plain), Rules())
        elif len(clients) < task.min_clients:
            return Outcome(why_skipped=f"the task needs {task.min_clients} models")
        else:
            strategy = self._strategy_at(one)
        inputs = strategy.inputs_of(one, self._timeline.read_file, clients)
        # Other models may raise other questions of the server's data than the recorded ones.
        return strategy.aggregate(replace(inputs, evaluator=self._evaluator, recorded={}))

    def _strategy_at(self, one: Round) -> Strategy:
        """Return a copy of the strategy as it stood when the round was open."""
        if self._replayed >= one.number:
            self._strategy, self._replayed = self._fresh_strategy(), 0
        if self._strategy.has_state:
            for earlier in self._timeline.rounds[self._replayed : one.number - 1]:
                self._strategy.replay(earlier, self._timeline.read_file)
                self._replayed = earlier.number
        (strategy := copy.deepcopy(self._strategy)).broadcast(one.number, one.members)
        return strategy

    def _fresh_strategy(self) -> Strategy:
        return Strategy(self._timeline.task, copy.deepcopy(self._experiment.rules))
