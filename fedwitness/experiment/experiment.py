"""What a scenario becomes before any node starts: its data, model, rules and attacks."""

import hashlib
import statistics
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Literal

import numpy as np

from fedwitness.attacks.base import overridden
from fedwitness.attacks.campaign import Campaign
from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.data.sharing import Share, set_aside
from fedwitness.fl_nodes.defenses.base import Aggregator, Defense, has_step
from fedwitness.fl_nodes.defenses.pipeline import Pipeline
from fedwitness.fl_nodes.defenses.upsample import Upsample
from fedwitness.fl_nodes.nodes.evaluation import ServerData
from fedwitness.fl_nodes.nodes.hooks import Report
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.objectives.metrics import Metric, target_halves
from fedwitness.fl_nodes.randomness import derive, generator, seed_libraries
from fedwitness.fl_nodes.selection.cohorts import Selection
from fedwitness.fl_nodes.weights import size_limit
from fedwitness.network.consortium import SERVER, Consortium

from ..plugins.experiments import DATA, METRIC, MODEL
from ..plugins.files import public_name
from ..plugins.rules import AGGREGATOR, DEFENSE, SELECTOR, declaration
from ..scenarios.schema import Scenario, cores
from .campaigns import campaign_of
from .data import blamed_on, load_data, share_data
from .learner import Learner, is_fork_safe
from .training import declared_objective, objective_of

# More would only wait for each other's turn in Python.
_MOST_SCORING_THREADS = 4


class Experiment:
    """Creating one raises `BadSetting` for whatever only the data or the model could reveal."""

    will_fork = True

    def __init__(self, scenario: Scenario, report: Report) -> None:
        self.scenario = scenario
        is_built_in = scenario.data.name in DATA.built_in and not (scenario.data.shaper or scenario.data.downloader)
        with ThreadPoolExecutor(1) as background:
            # Importing torch is as slow as unpacking the data, so they go side by side.
            loading = background.submit(self._load, report) if is_built_in else None
            if is_fork_safe(scenario):
                import_module("fedwitness.fl_nodes.learning.torch_engine")
            self._seed("data")
            self.data, self.data_sha256 = loading.result() if loading else self._load(report)
        self._seed("rules")
        self._aggregator: Aggregator = AGGREGATOR.build(scenario.server.aggregator, Aggregator)
        self._defenses: list[Defense] = [DEFENSE.build(entry, Defense) for entry in scenario.defenses]
        self._upsample = next((defense for defense in self._defenses if isinstance(defense, Upsample)), None)
        if self._upsample:
            with blamed_on(f"defenses.{self._defenses.index(self._upsample)}.target"):
                target_halves(self.data, self._upsample.target)
        self.shares, self._root = self._share_out(self._aggregator.root_samples)
        self.secret = self._draw_secret() if any(defense.needs_secret for defense in self._defenses) else None
        self.campaigns = [self._campaign(index) for index in range(len(scenario.attacks))]
        self._metrics = self._checked_metrics()
        sizes = [len(share.train) for share in self.shares.values()] + ([len(self._root)] if self._root else [])
        self.learner = Learner(scenario, self.data, will_fork=self.will_fork, client_sizes=sizes)

    def task(self, task_id: str, consortium: Consortium) -> records.Task:
        members = [
            records.Member(node_id=node_id, public_key=signer.identity.public_key)
            for node_id, signer in consortium.clients.items()
        ]
        return self.task_of(task_id, consortium.server.identity.public_key, members)

    def task_of(self, task_id: str, public_key: str, members: list[records.Member]) -> records.Task:
        scenario, server = self.scenario, self.scenario.server
        model = self.learner.spec.model_copy(update={"encoding": encoding_of(self.data)})
        cohort_seed = derive(scenario.seed, 0, SERVER, "cohort").hex()
        return records.Task(
            task_id=task_id,
            node_id=SERVER,
            public_key=public_key,
            members=members,
            model=model,
            cohort_rule=records.CohortRule(
                **declaration(SELECTOR, server.selector), size=scenario.cohort_size, seed=cohort_seed
            ),
            aggregator=records.Rule(**declaration(AGGREGATOR, server.aggregator)),
            server_learning_rate=server.learning_rate,
            weighting=self._weighting(),
            defenses=[records.Rule(**declaration(DEFENSE, entry)) for entry in scenario.defenses],
            secret_sha256=self.secret and hashlib.sha256(self.secret.encode()).hexdigest(),
            min_clients=server.min_clients,
            min_samples=server.min_samples,
            max_samples=max([len(self.data.train), *(len(share.train) for share in self.shares.values())]),
            max_model_size=size_limit(model.tensors),
            rounds=scenario.rounds,
            stop_at_accuracy=scenario.stop_at_accuracy,
            keep_models=scenario.keep_models,
            parent=None,
            rules_version=records.RULES_VERSION,
            objective=declared_objective(scenario),
        )

    def _weighting(self) -> Literal["samples", "equal"]:
        """Nobody can check a client's sample count, so under a robust rule it carries no weight unless asked to."""
        if (asked := self.scenario.server.weighting) != "auto":
            return asked
        return "equal" if any(rule.robust for rule in (self._aggregator, *self._defenses)) else "samples"

    def server_rules(self, task: records.Task) -> tuple[Selection, Pipeline]:
        selection = Selection(task, SELECTOR.build(self.scenario.server.selector), self._upsample)
        return selection, Pipeline(task, self._aggregator, self._defenses, self.secret)

    def server_data(self, memory: StateFolder | None = None, *, beside_clients: bool = False) -> ServerData:
        holders = (getattr(metric, "__self__", metric) for _, metric in self._metrics)
        state_store = StateStore(memory, "metrics", [getattr(holder, "__dict__", {}) for holder in holders])
        every, threads = self.scenario.server.evaluate_every, self._scoring_threads() if beside_clients else 1
        return ServerData(self.learner.engine, self.data, self._metrics, self._root, every, state_store, threads)

    def _scoring_threads(self) -> int:
        """Where training fills the cores, taking turns at them costs less than sharing them."""
        scenario, model = self.scenario, self.scenario.model.name
        is_known_safe = model in MODEL.built_in and scenario.device == "cpu" and not self._metrics
        # An mlp trains so quickly that its rounds leave gaps, which the score fills.
        is_crowded = model != "mlp" and cores() <= min(scenario.workers, scenario.cohort_size, _MOST_SCORING_THREADS)
        return cores() if is_known_safe and is_crowded else 1

    @property
    def client_defenses(self) -> list[Defense]:
        return [defense for defense in self._defenses if has_step(defense, "on_client")]

    def campaigns_with(self, hooks: tuple[str, ...]) -> list[Campaign]:
        return [campaign for campaign in self.campaigns if overridden(campaign.attack, hooks)]

    def _load(self, report: Report) -> tuple[DataSet, str]:
        data = load_data(self.scenario.data, report, objective_of(self.scenario).targets)
        return data, data.digest()

    def _share_out(self, root_samples: int) -> tuple[dict[str, Share], Samples | None]:
        """Each client's share, and the samples that the server keeps."""
        scenario, root = self.scenario, None
        self._seed("partition")
        shares = share_data(scenario, self.data)
        if root_samples:
            with blamed_on("server.aggregator"):
                rng = generator(scenario.seed, 0, SERVER, "root")
                rows, shares = set_aside(shares, len(self.data.train), root_samples, rng)
            # Repeated, so that the server takes as many steps as a typical client.
            typical = statistics.median_low(len(share.train) for share in shares)
            root = self.data.train[np.resize(rows, max(root_samples, typical))]
        return dict(zip(scenario.client_ids, shares, strict=True)), root

    def _draw_secret(self) -> str:
        """In an experiment the noise follows from the seed, so that the run repeats."""
        return derive(self.scenario.seed, 0, SERVER, "secret").hex()

    def _campaign(self, index: int) -> Campaign:
        self._seed(f"attack/{index}")
        return campaign_of(self.scenario, index, self.data)

    def _checked_metrics(self) -> list[tuple[str, Metric]]:
        metrics: list[tuple[str, Metric]] = [(c.name, c.attack.measure) for c in self.campaigns_with(("measure",))]
        for n, entry in enumerate(self.scenario.metrics):
            metric = METRIC.build(entry)
            with blamed_on(f"metrics.{n}"):
                getattr(metric, "check", lambda data: None)(self.data)
            metrics.append((public_name(entry.name), metric))
        return metrics

    def _seed(self, purpose: str) -> None:
        seed_libraries(generator(self.scenario.seed, 0, SERVER, f"libraries/{purpose}"))
