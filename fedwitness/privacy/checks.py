"""Refuses, before training, an attack on privacy that could not run or could not be scored."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from fedwitness.attacks.campaign import Campaign
from fedwitness.attacks.privacy.base import PrivacyAttack
from fedwitness.attacks.privacy.model import ObservedModel
from fedwitness.fl_nodes.learning.engine import UnfitModel

from ..errors import BadSetting, at
from ..experiment.data import blamed_on
from ..experiment.experiment import Experiment
from ..experiment.training import objective_of
from ..plugins.files import public_name
from ..scenarios.client_names import no_such_client
from .entries import member_of, privacy_attacks, victims_of
from .real_updates import ALTERING_HOOKS

# A fork inherits the job, which cannot be pickled.
_jobs: list[Callable[[], None]] = []


def check_privacy_attacks(experiment: Experiment) -> None:
    """Raise `BadSetting` if one of the experiment's attacks on privacy does not fit its settings or its model."""
    if not (attacks := privacy_attacks(experiment)):
        return
    if experiment.scenario.keep_models != "all":
        raise BadSetting("keep_models", "attacks on privacy read every round's models after training. Set this to all.")
    for campaign, attack in attacks:
        with at(f"attacks.{campaign.index}"):
            _check_settings(experiment, campaign, attack)
    if not experiment.will_fork:
        _check_models(experiment)
        return
    # In a child, since a backward pass in this process could break autograd in every later fork.
    _jobs.append(partial(_check_models, experiment))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        if problem := child.submit(_run_last_job).result():
            raise BadSetting(*problem)


def _check_settings(experiment: Experiment, campaign: Campaign, attack: PrivacyAttack) -> None:
    scenario, member = experiment.scenario, member_of(attack)
    for method in "infer", "score":
        if getattr(type(attack), method) is getattr(PrivacyAttack, method):
            raise BadSetting("name", f"{public_name(campaign.name)} must define {method}")
    if attack.member is not None and attack.observer != "member":
        raise BadSetting("member", "this names the observer `member`. Add `observer: member` beside it.")
    if attack.with_local_models and attack.observer != "auditor":
        raise BadSetting("with_local_models", "this is about an auditor's evidence. Add `observer: auditor` beside it.")
    if member is not None and member not in scenario.client_ids:
        raise BadSetting("member", no_such_client(member, scenario.clients.names, scenario.clients.count))
    if campaign.from_round > scenario.rounds:
        raise BadSetting("from_round", f"the run has only {scenario.rounds} rounds")
    if not (victims := victims_of(campaign, attack)):
        raise BadSetting("clients", "the attack needs a victim" + f" other than its member, {member}" * bool(member))
    if not any(len(experiment.shares[client].test) for client in victims):
        raise BadSetting("clients", "the victims have no test samples, which the attack's control needs")
    if scenario.secure_aggregation:
        replayed = set(scenario.client_ids) if attack.needs_real_updates else {member}
        for other in experiment.campaigns_with(ALTERING_HOOKS):
            if changed := other.targets & replayed:
                problem = f"it needs the real update of {min(changed)}, which secure aggregation does not store"
                raise BadSetting("", f"{problem}, and which cannot be trained again under {public_name(other.name)}")


def _check_models(experiment: Experiment) -> None:
    learner, name = experiment.learner, public_name(experiment.scenario.model.name)
    model = ObservedModel(learner.engine, objective_of(experiment.scenario), experiment.data)
    for campaign, attack in privacy_attacks(experiment):
        with blamed_on(f"attacks.{campaign.index}", f"{public_name(campaign.name)} cannot attack {name}: "):
            model.load(learner.first_model(learner.spec))
            try:
                attack.check_model(model)
            except UnfitModel as error:
                raise ValueError(str(error)) from None


def _run_last_job() -> tuple[str, str] | None:
    """Return the arguments of the job's `BadSetting`, which itself does not survive pickling."""
    try:
        _jobs[-1]()
    except BadSetting as error:
        return error.key, error.problem
    return None
