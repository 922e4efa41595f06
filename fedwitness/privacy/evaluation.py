"""Runs each attack on privacy on a finished run, and scores it."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from fedwitness.attacks.campaign import AttackFailed, Campaign
from fedwitness.attacks.checks import require
from fedwitness.attacks.privacy.base import PrivacyAttack, PrivacyScore, RealData
from fedwitness.attacks.privacy.model import ObservedModel
from fedwitness.attacks.privacy.observation import Observation
from fedwitness.fl_nodes.events import Emit
from fedwitness.fl_nodes.randomness import generator, seed_libraries
from fedwitness.fl_nodes.weights import Weights, numpy_dtype

from ..experiment.experiment import Experiment
from ..experiment.nodes import task_model
from ..experiment.training import objective_of
from ..plugins.files import public_name
from ..runs.events import PrivacyAttackScored
from ..runs.folder import RunFolder
from ..runs.privacy_results import AttackResult, PrivacyResults
from ..runs.timeline import Timeline
from .entries import column_names, member_of, observer_name, privacy_attacks, victims_of
from .examples import examples_of
from .ground_truth import ground_truth, records_of
from .holdings import holdings_of
from .observing import HeldFiles, RoundObserver
from .real_updates import RealUpdates

_NO_VICTIM = "No victim with test samples like its training samples took part in these rounds."
_NO_UPDATE = " The observer holds no update of these rounds."


def run_privacy_attacks(experiment: Experiment, folder: RunFolder, emit: Emit) -> PrivacyResults:
    """Run and score the experiment's attacks on privacy. It changes no file of the run. Raises `AttackFailed`."""
    attacks, results = privacy_attacks(experiment), PrivacyResults(attacks=[], examples={})
    with finished_run(experiment, folder) as run:
        for (campaign, attack), column in zip(attacks, column_names(attacks), strict=True):
            name, observer = public_name(campaign.name), observer_name(attack)
            score, prepared = PrivacyScore(None, None, _NO_VICTIM), run.prepare(campaign, attack)
            is_blind = bool(prepared and not any(one.updates for one in prepared[0].rounds))
            with _blaming(name, "infer"):
                guess = prepared and attack.infer(prepared[0])
            with _blaming(name, "score"):
                if prepared:
                    score = require(PrivacyScore, attack.score(guess, prepared[1]))
                if len(score.examples):
                    results.examples[campaign.index] = examples_of(score.examples, experiment.data)
                result = AttackResult(
                    index=campaign.index,
                    name=name,
                    observer=observer,
                    column=column,
                    value=_finite(score.value),
                    control=_finite(score.control),
                    value_is=attack.metric,
                    control_is=attack.control,
                    detail=(score.detail + _NO_UPDATE * is_blind).strip(),
                )
            results.attacks.append(result)
            emit(PrivacyAttackScored(name=name, observer=observer, value=result.value, control=result.control))
    return results


class FinishedRun:
    """A run whose training is over, from which each attack gets its observation, and the truth for its score."""

    def __init__(self, experiment: Experiment, folder: RunFolder, scratch: Path) -> None:
        self._experiment = experiment
        self._timeline = timeline = Timeline.read(folder)
        engine = task_model(experiment, timeline.task, folder.nodes).engine()
        self._model = ObservedModel(engine, objective_of(experiment.scenario), experiment.data)
        self._real_updates = RealUpdates(experiment, timeline, engine, scratch)

    def prepare(self, campaign: Campaign, attack: PrivacyAttack) -> tuple[Observation, RealData] | None:
        """Return what the attack is given and what it is scored against, or None if there is nothing to score."""
        experiment, timeline, member = self._experiment, self._timeline, member_of(attack)
        # Not by the entry's place, so that observers with the same holdings get the same result.
        rng = partial(generator, experiment.scenario.seed, 0, "observer")
        rounds = [one for one in timeline.rounds if one.closing_record and campaign.is_active(one.number)]
        took_part = {client for one in rounds for client in (*one.models, *one.keys)}
        victims = [client for client in victims_of(campaign, attack) if client in took_part]
        found = victims and ground_truth(experiment, timeline.task, victims, rounds, self._real_updates, rng("truth"))
        if not found:
            return None
        truth, candidates = found
        holdings = holdings_of(attack, timeline, tls=experiment.scenario.network.tls)
        observer = RoundObserver(timeline, holdings, member, partial(self._real_updates, member) if member else None)
        self._model.load(self._earliest_model(observer.files))
        seed_libraries(rng("libraries"))
        observation = Observation(
            observer=attack.observer,
            victims=tuple(victims),
            clients_per_round=experiment.scenario.cohort_size,
            rounds=list(filter(None, map(observer.observe, rounds))),
            model=self._model,
            ledger=[signed.record.model_dump() for signed in timeline.entries] if holdings.reads_ledger else [],
            files=observer.files.readers(),
            own_records=records_of(experiment, [member], "train") if member else None,
            candidates=candidates if attack.needs_candidates else None,
            rng=rng("attack"),
        )
        return observation, truth

    def _earliest_model(self, files: HeldFiles) -> Weights:
        """Return the first global model that is held, or else zeros, so that no other observer's weights remain."""
        timeline = self._timeline
        digests = (one.global_record.record.sha256 for one in timeline.rounds)
        if sha256 := next((sha256 for sha256 in digests if sha256 in files), None):
            return files.model(sha256)
        return {
            tensor.name: np.zeros(tensor.shape, numpy_dtype(tensor.dtype)) for tensor in timeline.task.model.tensors
        }


@contextmanager
def finished_run(experiment: Experiment, folder: RunFolder) -> Iterator[FinishedRun]:
    """Open a run. Updates that are trained again are kept in its private/ until the block ends."""
    scratch = folder.private / "retrained"
    shutil.rmtree(scratch, ignore_errors=True)  # A run that was killed leaves it.
    scratch.mkdir(parents=True)
    try:
        yield FinishedRun(experiment, folder, scratch)
    finally:
        shutil.rmtree(scratch)


@contextmanager
def _blaming(name: str, method: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise AttackFailed(f"attack {name} failed in {method}: {type(error).__name__}: {error}") from error


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
