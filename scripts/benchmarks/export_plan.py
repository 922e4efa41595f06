"""Writes a finished run's work as a plan for the peers: export_plan.py RUN PLAN

The first model, the cohorts and the scores come from the run's ledger. The shares and the batches come from the
functions that the run used.
"""

import itertools
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import torch
from plan import ClientScores, Plan, Turn

import fedwitness
from fedwitness.experiment.data import load_data, share_data
from fedwitness.fl_nodes import learning
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.data.sharing import Indices
from fedwitness.fl_nodes.learning.engine import Hyperparameters
from fedwitness.fl_nodes.randomness import generator, seed_libraries
from fedwitness.forensics.run_scenario import stored_scenario
from fedwitness.plugins.experiments import MODEL
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.models import global_model, global_record
from fedwitness.runs.results import read_metrics
from fedwitness.runs.timeline import Timeline
from fedwitness.scenarios.schema import Scenario


def export(run: Path, folder: Path) -> Plan:
    timeline, scenario = Timeline.read(RunFolder(run)), stored_scenario(RunFolder(run))
    data = load_data(scenario.data, lambda event: None)
    shares, numbers = share_data(scenario, data), {client: n for n, client in enumerate(scenario.client_ids)}
    trains, tests = [share.train for share in shares], [share.test for share in shares]
    train_rows, test_rows = _rows_when_joined(trains), _rows_when_joined(tests)
    settings = Hyperparameters.read(timeline.round(1).global_record.record.hyperparameters)

    def turn(round_id: int, client: str) -> Turn:
        number, rng = numbers[client], generator(scenario.seed, round_id, client, "training")
        seed_libraries(rng)
        size = len(trains[number])
        steps = list(settings.batches(size, rng)), settings.first_scored_step(size)
        return Turn(number, train_rows[number], test_rows[number], torch.initial_seed(), *steps)

    closed = timeline.rounds[: timeline.closed]
    rounds = [[turn(each.number, client) for client in each.global_record.record.cohort] for each in closed]
    tensors = [tensor.name for tensor in timeline.task.model.tensors]
    rules = settings.optimizer, settings.learning_rate, scenario.server.aggregator.name
    plan = Plan(folder, len(shares), tensors, *rules, rounds)
    plan.expected.folder.mkdir(parents=True)
    plan.write()
    for part, samples in (
        ("train", data.train[np.concatenate(trains)]),
        ("client-test", data.test[np.concatenate(tests)]),
        ("server-test", data.test),
    ):
        plan.write_samples(part, data.inputs(samples), samples.y.astype(np.int64))
    _write_module(plan, scenario, data, fedwitness.load_model(run, 0))
    _write_expected(plan, timeline, numbers)
    return plan


def _rows_when_joined(parts: list[Indices]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))]


def _write_module(plan: Plan, scenario: Scenario, data: DataSet, weights: dict[str, np.ndarray]) -> None:
    """Store the run's own module with the code of its layers, so that the peers have whatever tuning those have."""
    module = MODEL.bind(
        scenario.model, input_shape=data.input_shape, classes=data.classes, vocabulary=data.vocabulary
    )()
    module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
    cloudpickle.register_pickle_by_value(learning)
    try:
        plan.module_file.write_bytes(cloudpickle.dumps(module))
    finally:
        cloudpickle.unregister_pickle_by_value(learning)


def _write_expected(plan: Plan, timeline: Timeline, numbers: dict[str, int]) -> None:
    def model(round_id: int) -> list[np.ndarray]:
        weights = global_model(timeline, global_record(timeline, round_id))
        return [weights[name] for name in plan.tensors]

    expected = plan.expected
    for number in 0, *expected.kept_rounds:
        expected.add_model(number, model(number))
    for number, row in read_metrics(timeline.folder).items():
        expected.add_score(row["accuracy"], row["loss"])
        expected.add_clients(
            ClientScores(number, numbers[client], *(getattr(signed.record, name) for name in ClientScores._fields[2:]))
            for client, signed in timeline.round(number).models.items()
        )


if __name__ == "__main__":
    export(*map(Path, sys.argv[1:]))
