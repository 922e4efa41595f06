"""What a scenario becomes before any node starts: its data, model, rules and attacks."""

import hashlib
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module

import numpy as np

from fedwitness.attacks.base import overridden
from fedwitness.attacks.campaign import Campaign
from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.payloads import declared_payloads
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.data.sharing import Share, set_aside
from fedwitness.fl_nodes.defenses.base import Defense, Rule, has_step
from fedwitness.fl_nodes.defenses.pipeline import rule_labels
from fedwitness.fl_nodes.defenses.privacy import GaussianMechanism
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.objectives.metrics import Metric
from fedwitness.fl_nodes.randomness import derive, generator, seed_libraries
from fedwitness.fl_nodes.weights import size_limit
from fedwitness.network.consortium import SERVER

from ..errors import BadSetting
from ..plugins.experiments import DATA, METRIC
from ..plugins.files import public_name
from ..plugins.kind import Kind
from ..plugins.rules import AGGREGATOR, ALGORITHM, DEFENSE, OPTIMIZER, SCHEDULE, SELECTOR, declaration
from ..runs.folder import RunFolder
from ..scenarios.privacy_checks import declared_defense
from ..scenarios.rule_checks import build_rules, weighting_of
from ..scenarios.schema import Data, Scenario
from ..scenarios.secure_checks import check_model_size, secure_terms
from ..settings.groups import PlugIn
from .campaigns import campaign_of
from .data import blamed_on, load_with_digest, share_data
from .learner import TORCH_ENGINE, Learner, is_fork_safe
from .reading import declared_reading
from .start_from import Source, read_source
from .training import check_noisy_steps, declared_objective, objective_of

DataLoader = Callable[[Data, Emit, records.Targets], tuple[DataSet, str]]


class Experiment:
    """A scenario, loaded. Creating one raises `BadSetting` for whatever only the data or the model could reveal.

    `begun` is the folder of the run that is resumed, repaired or debugged, whose files stand in for `start_from`.
    """

    will_fork = True
    #: Without data of its own, a server has only a stand-in for it, and the silos score the model.
    has_data = True

    def __init__(
        self, scenario: Scenario, emit: Emit, begun: RunFolder | None = None, load: DataLoader = load_with_digest
    ) -> None:
        if scenario.flower:
            raise BadSetting("flower", "this needs the data and the model, which a Flower app keeps to itself")
        self.scenario = scenario
        is_built_in = scenario.data.name in DATA.built_in and not (scenario.data.shaper or scenario.data.downloader)
        targets = objective_of(scenario).targets  # Not in the background, since a user's file may import torch too.
        with ThreadPoolExecutor(1) as background:
            # Importing torch is as slow as unpacking the data, so they go side by side.
            loading = background.submit(load, scenario.data, emit, targets) if is_built_in else None
            if is_fork_safe(scenario):
                import_module(TORCH_ENGINE)
            self._seed("data")
            self.data, self.data_sha256 = loading.result() if loading else load(scenario.data, emit, targets)
        if source := self._read_source(begun):
            self.data = source.aligned(self.data)
        self._seed("rules")
        rules = build_rules(scenario)
        if (
            source
            and source.task
            and not source.declared
            and any(isinstance(d, GaussianMechanism) for d in rules.defenses)
        ):
            raise BadSetting(
                "start_from",
                f"the ε would not count what {source.name} has learned of the clients. If that run trained on public "
                "data only, save fedwitness.load_model(run) as a safetensors file, and start from that.",
            )
        #: What simulated noise follows from. Training on from a model must not add the same noise again.
        self.noise_seed = f"{scenario.seed}/{source.sha256}" if source else str(scenario.seed)
        self.secret = self._draw_secret() if any(defense.needs_secret for defense in rules.defenses) else None
        self.rules = replace(rules, secret=self.secret)
        on_server: list[Rule] = [*rules.defenses, rules.aggregator]
        root_size = max(rule.root_samples for rule in on_server)
        self.shares, self.root = self._share_out(root_size)
        check_noisy_steps(scenario, rules.defenses, max([1, *(len(share.train) for share in self.shares.values())]))
        self.rule_samples = self._samples_by_rule(on_server)
        self.campaigns = [self._campaign(index) for index in range(len(scenario.attacks))]
        self.metrics = self._checked_metrics()
        sizes = [len(share.train) for share in self.shares.values()] + ([len(self.root)] if self.root else [])
        self.learner = Learner(scenario, self.data, will_fork=self.will_fork, client_sizes=sizes, source=source)
        check_model_size(scenario, self.learner.spec.tensors)
        self._check_model(on_server)
        for campaign in self.campaigns:
            if campaign.attack.needs_torch and not self.learner.is_torch:
                raise BadSetting(f"attacks.{campaign.index}", f"{campaign.name} needs a PyTorch module as the model")
        with blamed_on("algorithm"):
            self.payloads = declared_payloads(rules.algorithm, self.learner.spec.tensors)

    def task(self, task_id: str, public_key: str, members: list[records.Member]) -> records.Task:
        """Return the task that a server with this key creates for the scenario."""
        scenario, server = self.scenario, self.scenario.server
        model = self._declared_model()
        selector, seed = declaration(SELECTOR, server.selector), derive(scenario.seed, 0, SERVER, "cohort").hex()
        own = (n for n, entry in enumerate(scenario.defenses) if entry.name not in DEFENSE.built_in)
        drawn_by = next((n for n in own if has_step(self.rules.defenses[n], "draw_cohort")), None)
        secure = secure_terms(scenario, self.rules)
        return records.Task(
            task_id=task_id,
            node_id=SERVER,
            public_key=public_key,
            members=members,
            model=model,
            cohort_rule=records.CohortRule(**selector, size=scenario.cohort_size, seed=seed, drawn_by=drawn_by),
            aggregator=records.Rule(**declaration(AGGREGATOR, server.aggregator)),
            server_learning_rate=server.learning_rate,
            weighting=weighting_of(scenario, self.rules),
            defenses=[declared_defense(entry, scenario.rounds) for entry in scenario.defenses],
            secret_sha256=self.secret and hashlib.sha256(self.secret.encode()).hexdigest(),
            min_clients=max(server.min_clients, secure.min_clients if secure else 1),
            min_samples=server.min_samples,
            max_samples=max([len(self.data.train), *(len(share.train) for share in self.shares.values())]),
            max_model_size=size_limit(model.tensors),
            rounds=scenario.rounds,
            stop_at_accuracy=scenario.stop_at_accuracy,
            stop_at=scenario.stop_at,
            keep_models=scenario.keep_models,
            parent=None,
            rules_version=records.RULES_VERSION,
            algorithm=declared_rule(ALGORITHM, scenario.algorithm, "fedavg"),
            payloads=self.payloads,
            server_optimizer=declared_rule(OPTIMIZER, server.optimizer, "sgd"),
            schedule=declared_rule(SCHEDULE, scenario.clients.schedule, "constant"),
            objective=declared_objective(scenario),
            start_from=self.learner.start_from,
            server_data_sha256={label: _digest(samples) for label, samples in self.rule_samples.items()},
            secure=secure,
            score_every=None if self.has_data else server.evaluate_every,
            commitments=True,
            witnesses=server.witnesses,
        )

    def defenses_with(self, step: str) -> list[Defense]:
        return [defense for defense in self.rules.defenses if has_step(defense, step)]

    def campaigns_with(self, hooks: tuple[str, ...]) -> list[Campaign]:
        return [campaign for campaign in self.campaigns if overridden(campaign.attack, hooks)]

    def _declared_model(self) -> records.ModelSpec:
        declared = {"encoding": encoding_of(self.data), "reading": declared_reading(self.scenario.data)}
        return self.learner.spec.model_copy(update=declared)

    def _read_source(self, begun: RunFolder | None) -> Source | None:
        return read_source(self.scenario, begun)

    def _share_out(self, root_size: int) -> tuple[dict[str, Share], Samples | None]:
        """Return each client's share, and what the server trains on, whose first `root_size` samples are distinct."""
        scenario, root = self.scenario, None
        self._seed("partition")
        shares = share_data(scenario, self.data)
        if root_size:
            askers = (f"defenses.{n}" for n, rule in enumerate(self.rules.defenses) if rule.root_samples == root_size)
            with blamed_on(next(askers, "server.aggregator")):
                rng = generator(scenario.seed, 0, SERVER, "root")
                rows, shares = set_aside(shares, len(self.data.train), root_size, rng)
            # Repeated, so that the server takes as many steps as a typical client.
            typical = statistics.median_low(len(share.train) for share in shares)
            root = self.data.train[np.resize(rows, max(root_size, typical))]
        return dict(zip(scenario.client_ids, shares, strict=True)), root

    def _labelled(self, rules: list[Rule]) -> Iterator[tuple[str, str, Rule]]:
        """Pair each defence and the aggregator with its key in the scenario, and its label."""
        entries = [*self.scenario.defenses, self.scenario.server.aggregator]
        keys = [*(f"defenses.{n}" for n in range(len(entries) - 1)), "server.aggregator"]
        return zip(keys, rule_labels([public_name(entry.name) for entry in entries]), rules, strict=True)

    def _check_model(self, rules: list[Rule]) -> None:
        model = self.learner.spec.model_copy(update={"encoding": encoding_of(self.data)})
        for key, label, rule in self._labelled(rules):
            with blamed_on(key, f"{label} cannot run: "):
                if rule.runs_models and not self.learner.gives_logits:
                    raise ValueError("it reads the model's outputs, so it needs a PyTorch or Keras model")
                rule.check_model(model, self.data.targets)

    def _samples_by_rule(self, rules: list[Rule]) -> dict[str, Samples]:
        """Return the samples that each defence and the aggregator score models on, by label."""
        found = {}
        for key, label, rule in self._labelled(rules):
            with blamed_on(key):
                if (samples := rule.server_samples(self.data)) is not None and not isinstance(samples, Samples):
                    raise TypeError(f"server_samples must return Samples, not {type(samples).__name__}")
            if samples is None and rule.root_samples and self.root:
                samples = self.root[: rule.root_samples]
            if samples is not None:
                found[label] = samples
        return found

    def _draw_secret(self) -> str:
        """In an experiment the noise follows from the seed, so that the run repeats."""
        return derive(self.noise_seed, 0, SERVER, "secret").hex()

    def _campaign(self, index: int) -> Campaign:
        self._seed(f"attack/{index}")
        return campaign_of(self.scenario, index, self.data)

    def _checked_metrics(self) -> list[tuple[str, Metric]]:
        metrics = []
        for n, entry in enumerate(self.scenario.metrics):
            metric = METRIC.build(entry)
            with blamed_on(f"metrics.{n}"):
                getattr(metric, "check", lambda data: None)(self.data)
            metrics.append((public_name(entry.name), metric))
        return metrics

    def _seed(self, purpose: str) -> None:
        seed_libraries(generator(self.scenario.seed, 0, SERVER, f"libraries/{purpose}"))


class UnforkedExperiment(Experiment):
    """An experiment whose model runs in this very process. A fork would hang if TensorFlow has run here before."""

    will_fork = False


def declared_rule(kind: Kind, entry: PlugIn, default: str) -> records.Rule | None:
    """Return the rule as a task declares it. The default is left out, as in tasks from before there was a choice."""
    return None if entry.name == default else records.Rule(**declaration(kind, entry))


def _digest(samples: Samples) -> str:
    digest = hashlib.sha256()
    for array in samples:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
