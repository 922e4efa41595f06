"""Aggregates any of a round's stored models and scores the result, as the server would have."""

import copy
import hashlib
from functools import partial
from typing import Any

from safetensors.numpy import save

from fedwitness.fl_nodes.defenses.averages import FedAvg
from fedwitness.fl_nodes.defenses.pipeline import Candidate, Outcome, Pipeline, RuleFailed
from fedwitness.fl_nodes.history import Round
from fedwitness.fl_nodes.nodes.hooks import unheard

from ..errors import BadSetting, InputError, RunFailed
from ..experiment.data import earlier_defaults
from ..experiment.experiment import Experiment
from ..runs.folder import PathLike, RunFolder
from ..runs.timeline import Timeline
from ..scenarios.loading import Origin, load_plan
from ..scenarios.own_code import own_plug_ins
from ..scenarios.schema import Scenario
from ..settings.yaml_text import read_yaml_file
from ..simulation.repair import require_same_experiment


def stored_scenario(folder: RunFolder) -> Scenario:
    """As the run wrote it. Nothing that it names is loaded."""
    if not folder.scenario.is_file():
        raise InputError(f"{folder.scenario} is missing. Name the run's scenario with --scenario.")
    try:
        return Scenario.check(read_yaml_file(folder.scenario))
    except BadSetting as error:
        raise Origin(str(folder.scenario), ()).blame(error) from None


def read_scenario(folder: RunFolder, given: PathLike | None) -> Scenario:
    """A run folder may come from anyone, so only on the user's word does it run code or spend on anchors."""
    if given is None and ((own := own_plug_ins(stored := stored_scenario(folder))) or stored.anchor):
        raise InputError(
            f"the run's scenario would {f'run {own[0]}' if own else 'send anchors from your account'}. "
            f"If you trust it, start the debugger with --scenario {folder.scenario}"
        )
    plan = load_plan(given or folder.scenario)
    if plan.axes:
        raise InputError(f"{given} is a sweep. Name the scenario of one run, such as {folder.scenario}")
    scenario = plan.runs[0][1]
    if folder.scenario.is_file() and (data := stored_scenario(folder).data).name == scenario.data.name:
        return scenario.model_copy(update={"data": scenario.data.model_copy(update=earlier_defaults(data))})
    return scenario


class Bench:
    """Creating one loads the data and the model, and checks them against the ledger."""

    def __init__(self, scenario: Scenario, label: str, timeline: Timeline) -> None:
        self.scenario, self.origin = scenario, Origin(label, ())
        self._timeline = timeline
        try:
            self._experiment = Experiment(scenario, unheard)
            require_same_experiment(timeline, self._experiment, self._experiment.data_sha256)
        except BadSetting as error:
            raise self.origin.blame(error) from None
        self._fresh_rules = self._experiment.server_rules(timeline.task)[1]
        self._rules, self._rules_through = copy.deepcopy(self._fresh_rules), 0

    def evaluate(self, one: Round, clients: list[str], mean: bool) -> dict[str, Any]:
        task = self._timeline.task
        if lacking := [client for client in clients if client not in one.models]:
            raise InputError(f"{lacking[0]} published no model in round {one.number}")
        if not clients:
            raise InputError(f"no model of round {one.number} is left to aggregate")
        try:
            if mean:
                plain = task.model_copy(update={"defenses": [], "server_learning_rate": 1.0})
                outcome = self._aggregate(Pipeline(plain, FedAvg(), [], None), one, clients)
            elif len(clients) < task.min_clients:
                outcome = Outcome(why_skipped=f"the task needs {task.min_clients} models")
            else:
                outcome = self._aggregate(self._rules_before(one.number), one, clients)
            if outcome.weights is None:
                raise InputError(f"the rules would leave the model unchanged: {outcome.why_skipped}. Try the mean.")
            score = self._experiment.server_data().measure(outcome.weights, one.number, is_last=True)
        except RuleFailed as error:
            raise RunFailed(str(error)) from None
        return {
            "rule": "mean" if mean else ", ".join(rule.name for rule in (*task.defenses, task.aggregator)),
            "included": [client for client in clients if client not in outcome.excluded],
            "excluded": outcome.excluded,
            "sha256": hashlib.sha256(save(outcome.weights)).hexdigest(),
            "accuracy": score["accuracy"],
            "loss": score["loss"],
            "metrics": score["metrics"],
        }

    def _rules_before(self, number: int) -> Pipeline:
        """A copy, with what they remembered of the earlier rounds."""
        if type(self._rules.aggregator) is FedAvg and not self._timeline.task.defenses:
            return self._rules
        if self._rules_through >= number:
            self._rules, self._rules_through = copy.deepcopy(self._fresh_rules), 0
        for earlier in self._timeline.rounds[self._rules_through : number - 1]:
            if len(earlier.usable) >= self._timeline.task.min_clients:
                self._aggregate(self._rules, earlier, earlier.usable)
            self._rules_through = earlier.number
        return copy.deepcopy(self._rules)

    def _aggregate(self, rules: Pipeline, one: Round, clients: list[str]) -> Outcome:
        timeline, server = self._timeline, self._timeline.task.node_id
        records = [one.models[client].record for client in clients]
        try:
            models = [Candidate.of(r, partial(timeline.load, r.sha256, r.node_id)) for r in records]
            root = one.closing_record and one.closing_record.record.root_sha256
            base = timeline.load(one.global_record.record.sha256, server)
            return rules.run(one.number, base, models, timeline.load(root, server) if root else None)
        except RuleFailed as error:
            raise error.__cause__ if isinstance(error.__cause__, InputError) else error from None
