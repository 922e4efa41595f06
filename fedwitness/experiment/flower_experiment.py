"""The experiment of a Flower app, which has no data and no model of fedwitness's."""

from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any, NoReturn, cast

import numpy as np

from fedwitness.chaincode import records
from fedwitness.chaincode.refusal import Refusal, parse
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.data.sharing import Share
from fedwitness.fl_nodes.learning.engine import Engine, UnfitModel, describe_tensor
from fedwitness.fl_nodes.weights import Weights, first_non_finite

from ..errors import BadSetting
from ..flower.plan import AppPlan, published
from ..flower.probe import plan_of
from ..flower.project import Project
from ..scenarios.rule_checks import build_rules, why_unpublishable
from ..scenarios.schema import Scenario
from .campaigns import campaign_of
from .experiment import Experiment
from .learner import Learner

_RUNTIME = "fedwitness.flower.runtime.app"
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class _NoData:
    """Stands where a data set would. It holds no sample, so nothing can be trained or scored on it."""

    train = test = Samples(np.empty(0), np.empty(0))
    classes = 0

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Flower app keeps its data to itself, so its {name} is unknown")


class _AppLearner:
    """Stands where a `Learner` would. Its engine is the app."""

    start_from = None

    def __init__(self, scenario: Scenario, project: Project, plan: AppPlan) -> None:
        self._scenario, self._project, self._plan = scenario, project, plan
        # Flower averages integers to floats, and goes on with those.
        self._first = {n: v.astype(np.float64) if v.dtype.kind in "iub" else v for n, v in plan.first_model.items()}
        if not self._first:
            raise UnfitModel("it has no array")
        if broken := first_non_finite(self._first):
            raise UnfitModel(f"{broken!r} holds NaN or infinity")
        # Flower's other strategies treat BatchNorm's statistics as weights, so there they are no buffers here either.
        is_mean = not plan.settings.keys() & {"server.aggregator", "server.learning_rate"}
        tensors = [
            describe_tensor(name, v.shape, v.dtype.name, not (is_mean and name.rpartition(".")[2] in _STATISTICS))
            for name, v in self._first.items()
        ]
        self.spec = parse(
            records.ModelSpec, {"name": project.name, "input_mean": [], "input_std": [], "tensors": tensors}
        )

    def engine_for(self, spec: records.ModelSpec, frozen_file: object = None) -> Engine:
        return self.engine

    @cached_property
    def engine(self) -> Engine:
        scenario, app = self._scenario, import_module(_RUNTIME).App
        return cast(Engine, app(self._project, scenario.clients.count, scenario.seed, self._plan, scenario.client_ids))

    def first_model(self, spec: records.ModelSpec) -> Weights:
        return {name: values.copy() for name, values in self._first.items()}


class FlowerExperiment(Experiment):
    """A scenario with a Flower app, loaded. Creating one raises `BadSetting` if the app cannot run."""

    def __init__(self, scenario: Scenario) -> None:
        app = scenario.flower
        assert app
        self.scenario, self._project = scenario, Project.read(app.app, app.config)
        # Once for all processes, and before the app's modules, which may draw from torch's generator as they load.
        for module in "torch", _RUNTIME:
            import_module(module)
        self._plan = plan = plan_of(self._project, scenario.clients.count, scenario.seed, scenario.rounds)
        if changed := [key for key in plan.settings | app.taken if plan.settings.get(key) != app.taken.get(key)]:
            raise BadSetting(
                "flower.taken",
                f"the app now asks for {plan.settings.get(changed[0])} as {changed[0]}, and this scenario was written "
                f"for {app.taken.get(changed[0])}. Run the app's folder instead.",
            )
        for round_id, config in enumerate(plan.configs, 1):
            _require_publishable(published(config), round_id)
        try:
            self.learner = cast(Learner, _AppLearner(scenario, self._project, plan))
        except (UnfitModel, Refusal, ValueError, TypeError) as error:
            raise BadSetting("flower.app", f"its first model cannot be used: {error!s:.400}") from None
        self.data, self.data_sha256, self.root = cast(DataSet, _NoData()), "", None
        self.shares = dict.fromkeys(scenario.client_ids, Share(np.arange(0), np.arange(0)))
        self.rule_samples, self.metrics, self.payloads, self.noise_seed = {}, [], None, str(scenario.seed)
        self._seed("rules")
        rules = build_rules(scenario)
        self.secret = self._draw_secret() if any(defense.needs_secret for defense in rules.defenses) else None
        self.rules = replace(rules, secret=self.secret)
        self.campaigns = []
        for index in range(len(scenario.attacks)):
            self._seed(f"attack/{index}")
            self.campaigns.append(campaign_of(scenario, index))

    def task(self, task_id: str, public_key: str, members: list[records.Member]) -> records.Task:
        app = records.Rule(name=self._project.name, source_sha256=self._project.source_digest())
        objective = records.ObjectiveRule(
            name="flower-app", targets="unknown", metric="accuracy", higher_is_better=True
        )
        terms = {"app": app, "objective": objective, "max_samples": records.MAX_SAMPLES, "commitments": False}
        return super().task(task_id, public_key, members).model_copy(update=terms)

    def config_of(self, round_id: int) -> dict[str, Any]:
        """Return what a round's record asks of the clients."""
        return published(self._plan.configs[round_id - 1])

    def _declared_model(self) -> records.ModelSpec:
        return self.learner.spec


def _require_publishable(config: dict[str, Any], round_id: int) -> None:
    if cause := why_unpublishable(config):
        advice = "Have the ClientApp read any other from context.run_config."
        problem = f"the training config of round {round_id} does not fit the ledger: {cause}"
        raise BadSetting("flower.app", f"{problem} {advice}")
