"""Builds the trainer that a client committed to. Only built-in code runs, and code that the auditor named."""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from threadpoolctl import threadpool_limits

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.defenses.base import Defense, has_step
from fedwitness.fl_nodes.learning.engine import Engine
from fedwitness.fl_nodes.nodes.trainer import Trainer
from fedwitness.fl_nodes.weights import UnusableModel

from ..auditing.replays import CannotReplay
from ..auditing.rule_files import NotSupplied
from ..auditing.supplied import Supplied
from ..errors import BadSetting
from ..experiment.commitments import Code, Opening, Setup, platform_of
from ..experiment.learner import Learner
from ..experiment.platform import CALIBRATION, THREADS, UNKNOWN
from ..experiment.structure import has_structure, structure_doubt
from ..plugins.experiments import AUGMENTATION, MODEL, OBJECTIVE
from ..plugins.kind import Kind
from ..plugins.rules import ALGORITHM, DEFENSE
from ..scenarios.schema import Clients, Scenario
from ..settings.groups import PlugIn

_TF_THREADS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


@dataclass(frozen=True)
class Rebuilt:
    """A client's set-up on the auditor's machine. Clients that committed to the same one share it."""

    setup: Setup
    engine: Engine
    scenario: Scenario
    #: Why a result that differs would prove nothing here, if so.
    doubt: str | None
    #: How the set-up departs from the task, if it does.
    departure: str | None
    #: Why it is not known whether the model has the task's structure, if so.
    structure_doubt: str | None

    def trainer(self, task: records.Task, commitment: str, opening: Opening, data: tuple[Samples, Samples]) -> Trainer:
        """Return the client's own trainer, as it was before its first round. Its plug-ins are built anew."""
        start = opening.node_id, task, self.engine, lambda: copy.deepcopy(data), self.setup.seed
        return Trainer(*start, *_rules_of(self.scenario), opening.noise, commitment=commitment)


def rebuild(
    setup: Setup,
    task: records.Task,
    supplied: Supplied,
    samples: tuple[Samples, Samples],
    vocabulary: list[str],
    frozen_file: Callable[[records.FrozenFile], Path],
) -> Rebuilt:
    """Build and calibrate the set-up. Raises `CannotReplay` with the reason if it cannot be built here."""
    if "tensorflow" not in sys.modules:  # It reads these once, as it starts.
        os.environ.update({k: v for k, v in setup.platform.items() if k in _TF_THREADS and v == "1"})
    model = _rule(setup.model)
    declared = [(MODEL, model), (OBJECTIVE, task.objective), (ALGORITHM, task.algorithm)]
    declared += [
        *((DEFENSE, _rule(code)) for code in setup.defenses),
        *((AUGMENTATION, _rule(c)) for c in setup.augment),
    ]
    try:
        scenario = _scenario(setup, task, supplied)
        data = _data_set(task, samples, vocabulary)
        learner = Learner(scenario, data, will_fork=False, client_sizes=[len(data.train)])
        if not learner.fits(task.model):
            raise CannotReplay(f"{model.name}, as it is built here, does not have the task's tensors")
        engine = learner.engine_for(task.model, frozen_file)
        _rules_of(scenario)
        with threads_of(setup):
            doubts = [_difference(setup.platform, platform_of(scenario, task, engine, data))]
        doubts += [_doubt(kind, rule, task, supplied) for kind, rule in declared if rule]
        departure = _missing_defense(setup, task, supplied)
    except (NotSupplied, BadSetting, UnusableModel, ValidationError) as error:
        raise CannotReplay(str(error).rstrip(".")) from None
    if has_structure(learner.spec, task.model) is False:
        if not (learner.spec.structure and learner.spec.structure.trace_sha256):  # It may be spelled otherwise here.
            raise CannotReplay(f"{model.name} has other code or parameters than the task's model")
        departure = f"the model {model.name}, which has the task's tensors but not its structure"
    doubt = next(filter(None, doubts), None)
    return Rebuilt(setup, engine, scenario, doubt, departure, structure_doubt(learner.spec, task.model))


@contextmanager
def threads_of(setup: Setup) -> Iterator[None]:
    """Hold the libraries to one thread, if the client did. A sum's last bits depend on their number."""
    with threadpool_limits(1 if setup.platform.get(THREADS) == "1" else None):
        yield


def _rules_of(scenario: Scenario) -> tuple[Algorithm, list[Defense]]:
    return ALGORITHM.build(scenario.algorithm, Algorithm), [DEFENSE.build(one, Defense) for one in scenario.defenses]


def _rule(code: Code) -> records.Rule:
    return records.Rule.model_construct(**dict(code))


def _scenario(setup: Setup, task: records.Task, supplied: Supplied) -> Scenario:
    """Return the client's settings, with the auditor's own copy of each file."""

    def local(kind: Kind, rule: records.Rule | None, default: str = "") -> PlugIn:
        return supplied.with_files(kind, rule, task).entry if rule else PlugIn(name=default)

    augment = [local(AUGMENTATION, _rule(code)) for code in setup.augment]
    return Scenario(
        seed=setup.seed,
        device=setup.device,
        model=local(MODEL, _rule(setup.model)),
        objective=local(OBJECTIVE, task.objective, "classification"),
        algorithm=local(ALGORITHM, task.algorithm, "fedavg"),
        defenses=[local(DEFENSE, _rule(code)) for code in setup.defenses],
        clients=Clients.check(setup.settings).model_copy(update={"augment": augment}),
    )


def _data_set(task: records.Task, samples: tuple[Samples, Samples], vocabulary: list[str]) -> DataSet:
    """Return the samples with the task's scaling, which a client may not choose."""
    model, (train, test) = task.model, samples
    if (encoding := model.encoding) is None:
        raise CannotReplay("the task does not say how its data is encoded")
    if list(train.x.shape[1:]) != model.input_shape:
        raise CannotReplay(f"its inputs have the shape {list(train.x.shape[1:])}, and the task's {model.input_shape}")
    try:
        return DataSet(
            train,
            test if len(test) else train,
            encoding.classes,
            model.input_mean,
            model.input_std,
            vocabulary,
            encoding.meaning,
            encoding.feature_mean,
            encoding.feature_std,
            targets=task.targets,
            target_mean=encoding.target_mean,
            target_std=encoding.target_std,
        )
    except ValueError as error:
        raise CannotReplay(f"its samples do not fit the task: {error}") from None


def _difference(theirs: dict[str, str], ours: dict[str, str]) -> str | None:
    """Say why this machine may not compute as the client's did."""
    for name in (name for name in ours if name in theirs):
        if UNKNOWN in (theirs[name], ours[name]):
            what = (
                "the model cannot be calibrated on made-up inputs" if name == CALIBRATION else f"the {name} is unknown"
            )
            return f"{what}, so nothing shows that this machine computes as the client's did"
        if theirs[name] == ours[name]:
            continue
        if name == CALIBRATION:
            return "this machine does not reproduce the calibration that the client committed to"
        return f"the client committed to another platform: its {name} is {theirs[name]!r:.300}, and here {ours[name]!r}"
    return None if CALIBRATION in theirs else "the client committed to no calibration"


def _doubt(kind: Kind, rule: records.Rule, task: records.Task, supplied: Supplied) -> str | None:
    if rule.name not in kind.built_in and not rule.source_sha256:
        return f"no digest pins the code of the installed {kind.noun} {rule.name!r}"
    if files := supplied.with_files(kind, rule, task).unpinned:
        return f"the {kind.noun} {rule.name!r} may read {files[0]!r}, which no digest pins"
    return None


def _missing_defense(setup: Setup, task: records.Task, supplied: Supplied) -> str | None:
    """Name a built-in defence that the task asks of each client, and that this one leaves out."""
    own = [(code.name, code.parameters) for code in setup.defenses]
    for rule in task.defenses:
        is_lacking = rule.name in DEFENSE.built_in and (rule.name, rule.parameters) not in own
        if is_lacking and has_step(supplied.build(DEFENSE, rule, task, Defense), "on_client"):
            return f"training without the task's {rule.name}"
    return None
