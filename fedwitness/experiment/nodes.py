"""Builds the server and the clients. Simulation and deployment differ only in the `Node` that they pass."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedwitness.attacks.base import SERVER_HOOKS
from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.collusion import Collusion
from fedwitness.attacks.measuring import AttackMetric
from fedwitness.attacks.model_access import TaskModel
from fedwitness.attacks.on_client import AttackedClient, AttackedTrainer
from fedwitness.attacks.on_nodes import NodeAttacks
from fedwitness.attacks.on_server import AttackedServer, AttackedStrategy
from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.defenses.budget import PrivacyBudget
from fedwitness.fl_nodes.events import RowsOffered
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.nodes.client import Client
from fedwitness.fl_nodes.nodes.evaluation import ServerEvaluator
from fedwitness.fl_nodes.nodes.held_out_scorer import offer_of
from fedwitness.fl_nodes.nodes.node import Node
from fedwitness.fl_nodes.nodes.runtime import ClientRuntime, ServerRuntime
from fedwitness.fl_nodes.nodes.server import Server
from fedwitness.fl_nodes.nodes.state import StateFolder, StateStore
from fedwitness.fl_nodes.nodes.steps import Step
from fedwitness.fl_nodes.nodes.task_view import TaskView
from fedwitness.fl_nodes.nodes.trainer import Trainer
from fedwitness.fl_nodes.objectives.metrics import Metric
from fedwitness.fl_nodes.parts import attributes_of
from fedwitness.fl_nodes.randomness import generator
from fedwitness.fl_nodes.strategy import Strategy

from ..flower.nodes import AppEvaluator, AppTrainer, AttackedAppTrainer
from ..scenarios.schema import Scenario, cores
from .commitments import Committer
from .experiment import Experiment
from .flower_experiment import FlowerExperiment
from .training import hyperparameters_of, objective_of

# More would only wait for each other's turn in Python.
_MOST_SCORING_THREADS = 4


def task_model(experiment: Experiment, task: records.Task, nodes: Path) -> TaskModel:
    """Return the task's model, for a process that can read the server's store in `nodes`."""
    spec, store = task.model, ModelStore(nodes, task.node_id)
    engine = partial(experiment.learner.engine_for, spec, lambda file: store.path(file.sha256))
    return TaskModel(engine, experiment.data, spec.tensors, spec.frozen.tensors if spec.frozen else ())


def build_evaluator(
    experiment: Experiment, task: records.Task, model: TaskModel, state: StateFolder | None
) -> ServerEvaluator:
    """`state` is where the attacks' `measure` finds what they learned."""
    measuring = experiment.campaigns_with(("measure",))
    metrics: list[tuple[str, Metric]] = [(c.name, AttackMetric(c, task.node_id, state)) for c in measuring]
    owners = [*(campaign.attack for campaign in measuring), *(metric for _, metric in experiment.metrics)]
    parts = {f"metric.{n}.attributes": attributes_of(owner) for n, owner in enumerate(owners)}
    return (AppEvaluator if task.app else ServerEvaluator)(
        model.engine(),
        experiment.data,
        task.cohort_rule.seed,
        metrics + experiment.metrics,
        experiment.root,
        experiment.rule_samples,
        experiment.scenario.server.evaluate_every,
        StateStore(state, "metrics", parts),
        min(cores(), _MOST_SCORING_THREADS),
    )


def build_server(
    experiment: Experiment, task: records.Task, node: Node[ServerRuntime], nodes: Path, state: StateFolder
) -> Server:
    """Build the server, which puts the task on the ledger."""
    scenario, learner, model = experiment.scenario, experiment.learner, task_model(experiment, task, nodes)
    lasting = ModelStore(nodes, node.node_id)  # With no retention, since every round needs the frozen tensors.
    if (frozen := task.model.frozen) and frozen == learner.spec.frozen and not lasting.path(frozen.sha256).exists():
        lasting.save(learner.frozen_weights())
    with node.runtime.watch(Step("building the model", 0, node.node_id)):
        evaluator = build_evaluator(experiment, task, model, state)
    asked = experiment.config_of if isinstance(experiment, FlowerExperiment) else hyperparameters_of(scenario)
    rest = evaluator, asked, scenario.server.round_timeout, state
    if campaigns := experiment.campaigns_with(SERVER_HOOKS):
        attacks = NodeAttacks(node.node_id, campaigns, model, node.emit)
        return AttackedServer(node, AttackedStrategy(task, experiment.rules, attacks), *rest, attacks=attacks)
    return Server(node, Strategy(task, experiment.rules), *rest)


@dataclass(frozen=True)
class ClientSetup:
    """What the clients of one process share."""

    scenario: Scenario
    view: TaskView
    model: TaskModel
    algorithm: Algorithm
    defenses: Sequence[Defense]
    state: StateFolder
    campaigns: Sequence[Campaign] = ()
    collusion: Collusion | None = None
    #: What privacy noise is drawn from, if not from the scenario's seed.
    secret: str | None = None
    #: What keeps a silo within its target ε.
    budget: PrivacyBudget | None = None
    committer: Committer | None = None
    #: What a silo scores the global model on, if not all its test samples.
    unseen: Samples | None = None


def committer_of(experiment: Experiment, view: TaskView, model: TaskModel, folder: Path) -> Committer | None:
    """Return what makes a simulation's commitments, unless its task has none."""
    if not view.task.commitments:
        return None
    scenario, defenses = experiment.scenario, experiment.rules.defenses
    return Committer(scenario, view, model.engine(), experiment.data, defenses, folder, experiment.noise_seed)


def build_client(
    setup: ClientSetup, node: Node[ClientRuntime], load_data: Callable[[], tuple[Samples, Samples]]
) -> Client:
    """Build a client. It gets its own copy of each plug-in, so that what one remembers is the client's alone."""
    node_id, task = node.node_id, setup.view.task
    defenses = copy.deepcopy([defense for defense in setup.defenses if has_step(defense, "on_client")])
    algorithm, seed = copy.deepcopy(setup.algorithm), setup.scenario.seed
    made = setup.committer and setup.committer.commit(node.gateway.signer, load_data)
    secret, commitment = (made.noise, made.sha256) if made else (setup.secret, None)
    engine, of_app = setup.model.engine(), bool(setup.scenario.flower)
    training = node_id, task, engine, load_data, seed, algorithm, defenses, secret, setup.budget, commitment
    serving = [defense for defense in setup.defenses if has_step(defense, "on_peer_request")]
    rest = partial(_objection, setup, node_id), serving, setup.state
    campaigns = [campaign for campaign in setup.campaigns if node_id in campaign.targets]
    if campaigns or setup.collusion:
        attacks = NodeAttacks(node_id, campaigns, setup.model, node.emit)
        attacked = partial(AttackedAppTrainer, state_folder=setup.state) if of_app else AttackedTrainer
        trainer = attacked(*training, attacks=attacks)
        return AttackedClient(node, setup.view, trainer, *rest, attacks=attacks, collusion=setup.collusion)
    earlier = (made.earlier.noise, made.earlier.sha256) if made and made.earlier else None
    plain = partial(AppTrainer, state_folder=setup.state) if of_app else Trainer
    honest, offer = plain(*training, earlier=earlier), None
    if task.score_every:
        held_out = load_data()[1] if setup.unseen is None else setup.unseen
        offer = offer_of(held_out, honest, objective_of(setup.scenario), setup.model.data)
        node.emit(RowsOffered(node_id=node_id, rows=offer.rows, why_none=offer.why_none))
    return Client(node, setup.view, honest, *rest, held_out=offer)


def _objection(setup: ClientSetup, node_id: str, record: records.GlobalModel) -> records.DeclineReason | None:
    if setup.budget and not setup.budget.allows(record):
        return "by-choice"
    scenario, task = setup.scenario, setup.view.task
    clients, round_id = scenario.clients, record.round_id
    if (
        clients.availability < 1
        and generator(scenario.seed, round_id, node_id, "availability").random() >= clients.availability
    ):
        return "unavailable"
    accuracy = record.test_accuracy if task.rules_version == 1 or task.secure else record.median_test_accuracy
    rules = (rule for rule in clients.decline if rule.clients == ["all"] or node_id in rule.clients)
    return "by-choice" if any(rule.applies(round_id, accuracy) for rule in rules) else None
