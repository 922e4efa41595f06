"""Holds an inquiry: every client discloses, and the model's mistakes are traced. It never reads truth.json."""

import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

import fedwitness
from fedwitness.attacks.base import MeasureContext
from fedwitness.attacks.data.backdoor import BackdoorAttack
from fedwitness.attacks.measuring import AttackMetric
from fedwitness.experiment.experiment import Experiment
from fedwitness.fl_nodes.events import ignore
from fedwitness.fl_nodes.nodes.state import StateFolder
from fedwitness.runs.folder import RunFolder
from fedwitness.scenarios.resolving import resolve

from .rows import Scenario
from .runs import class_accuracies

_MISTAKES = 20


@dataclass(frozen=True)
class Inquiry:
    clients: list[str]
    #: The audit with every disclosure. It has the witnesses' findings too.
    report: fedwitness.AuditReport
    #: What `trace` accuses, with the clients that each of those stands for: one, or a group's.
    accused: dict[str, list[str]]
    #: Why a client could not disclose, or the mistakes could not be traced.
    refusals: dict[str, str]


def inquire(scenario: Scenario, folder: Path, clean: Path) -> Inquiry:
    """`clean` is the same run with no attack, which shows the class that was hurt."""
    experiment, model, refusals = Experiment(resolve(scenario), ignore), scenario.get("model"), {}
    with tempfile.TemporaryDirectory() as scratch:
        files = {client: Path(scratch, client) for client in experiment.scenario.client_ids}
        for client, file in files.items():
            try:
                fedwitness.disclose(folder, client, file)
            except fedwitness.InputError as error:
                refusals[client] = str(error)
        disclosures = [file for client, file in files.items() if client not in refusals]
        report = fedwitness.audit(folder, folder / "checkpoint.json", disclosures=disclosures, model=model)
    try:
        # The scenario lets it read data of our own, without which it has no references and scores nobody.
        traced = fedwitness.trace(folder, tuple(_mistakes(experiment, folder, clean)), scenario=scenario)
    except (fedwitness.InputError, fedwitness.DamagedLedger) as error:
        return Inquiry(list(files), report, {}, refusals | {"trace": str(error)})
    return Inquiry(list(files), report, {node: traced.groups.get(node, [node]) for node in traced.accused}, refusals)


def _mistakes(experiment: Experiment, folder: Path, clean: Path) -> fedwitness.Samples:
    """Return mistakes that a user could meet: inputs that set off a backdoor, or else of the class that fell most."""
    weights, engine, test = fedwitness.load_model(folder), experiment.learner.engine, experiment.data.test
    engine.set_parameters({tensor.name: weights[tensor.name] for tensor in experiment.learner.spec.tensors})

    def is_right(samples: fedwitness.Samples, row: int) -> bool:
        return bool(engine.evaluate(samples[row : row + 1]).accuracy)

    if campaign := next((c for c in experiment.campaigns if isinstance(c.attack, BackdoorAttack)), None):
        backdoor, last = campaign.attack, experiment.scenario.rounds
        metric = AttackMetric(campaign, "server", StateFolder(RunFolder(folder).memory, own_code=False))
        known = MeasureContext(last, weights, experiment.data, engine.evaluate, read_states=lambda: metric.states(last))
        plain = backdoor.test_samples(experiment.data)
        inputs = fedwitness.Samples(backdoor.triggered(plain.x, known), plain.y)
        has_trigger = not np.array_equal(inputs.x, plain.x)  # An edge case has none.
        rows = (
            row for row in range(len(inputs)) if (not has_trigger or is_right(plain, row)) and not is_right(inputs, row)
        )
    else:
        now, before = class_accuracies(folder), class_accuracies(clean)
        inputs = test[test.y == min(now, key=lambda label: (now[label] - before[label], now[label]))]
        rows = (row for row in range(len(inputs)) if not is_right(inputs, row))
    return inputs[np.fromiter(islice(rows, _MISTAKES), int)]
