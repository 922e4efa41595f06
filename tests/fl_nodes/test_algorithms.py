"""FedProx, FedNova, the server's optimisers and the schedules, against their formulas and PyTorch."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedwitness.errors import BadSetting
from fedwitness.fl_nodes.algorithms.fednova import FedNova, effective_steps
from fedwitness.fl_nodes.algorithms.fedprox import FedProx
from fedwitness.fl_nodes.algorithms.optimizers import OPTIMIZERS, Adagrad, Adam, Momentum, Yogi
from fedwitness.fl_nodes.algorithms.schedules import SCHEDULES, Cosine, Exponential, Linear, Step
from fedwitness.fl_nodes.defenses.averages import Median
from fedwitness.scenarios.resolving import resolve
from tests.support.federation import CLIENTS, COHORTS, SAMPLES, SETTINGS, Federation, batches, gradient

SCHEDULERS = torch.optim.lr_scheduler


def test_fedprox_descends_the_loss_plus_the_distance_from_the_global_model():
    federation = Federation(algorithm=FedProx(mu=0.7))
    model = federation.vector
    for round_id, cohort in enumerate(COHORTS, 1):
        results = [model.copy() for _ in cohort]
        for client, local in zip(cohort, results, strict=True):
            for batch in batches(client, round_id):
                local -= 0.1 * (gradient(local, batch) + 0.7 * (local - model))
        model = np.average(results, axis=0, weights=[len(SAMPLES[client]) for client in cohort])
        np.testing.assert_allclose(federation.run_round(cohort), model, atol=1e-6)


def local_sgd(model, client, round_id, momentum):
    """Returns the update, and the total weight of the gradients in it."""
    local, velocity, weight, total = model.copy(), 0, 0, 0
    for batch in batches(client, round_id):
        velocity, weight = momentum * velocity + gradient(local, batch), momentum * weight + 1
        local, total = local - 0.1 * velocity, total + weight
    return local - model, total


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_fednova_averages_normalised_updates(momentum):
    federation = Federation(replace(SETTINGS, momentum=momentum), algorithm=FedNova())
    model = federation.vector
    for round_id, cohort in enumerate(COHORTS, 1):
        updates, steps = map(np.array, zip(*(local_sgd(model, c, round_id, momentum) for c in cohort), strict=True))
        shares = np.array([len(SAMPLES[client]) for client in cohort]) / sum(len(SAMPLES[client]) for client in cohort)
        model = model + (shares @ steps) * (shares @ (updates / steps[:, None]))
        np.testing.assert_allclose(federation.run_round(cohort), model, atol=1e-5)


def test_under_a_robust_rule_no_claim_sets_the_step_of_fednova():
    federation = Federation(algorithm=FedNova(), aggregator=Median(), weighting="equal")
    model = federation.vector
    updates = np.array([local_sgd(model, client, 1, 0)[0] for client in CLIENTS])
    expected = model + 6 * np.median(updates / np.array([[2], [6], [8], [250_000]]), axis=0)
    np.testing.assert_allclose(federation.run_round(CLIENTS, claims={"client-3": 10**6}), expected, atol=1e-6)


def test_fednova_counts_steps_at_any_momentum():
    assert effective_steps(100, 1 - 1e-15) == pytest.approx(5050)
    assert effective_steps(10**12, 0.5) == 2 * 10**12 - 2


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (Momentum(0.5), [4, 1]),
        (Adam(beta1=0.5, beta2=0.75, tau=1), [2 / 3, 0.5 / (math.sqrt(3.25) + 1)]),
        (Yogi(beta1=0.5, beta2=0.75, tau=1), [2 / 3, 0.5 / (math.sqrt(3.75) + 1)]),
        (Adagrad(tau=1), [4 / 5, -1 / (math.sqrt(17) + 1)]),
        (Adagrad(beta1=0.5, tau=1), [2 / 5, 0.5 / (math.sqrt(17) + 1)]),
        (
            Adam(beta1=0.5, beta2=0.75, tau=1, bias_correction="flower"),
            [2 / 3 * math.sqrt(7 / 16) / 0.75, 0.5 / (math.sqrt(3.25) + 1) * math.sqrt(37 / 64) / 0.875],
        ),
    ],
)
def test_an_optimiser_takes_the_steps_worked_by_hand(optimizer, expected):
    state = {}
    assert [optimizer(np.array([update]), state)[0] for update in (4.0, -1.0)] == pytest.approx(expected)


def test_adam_with_bias_correction_is_that_of_pytorch():
    theirs, ours, state = torch.zeros(5, dtype=torch.float64), np.zeros(5), {}
    reference = torch.optim.Adam([theirs], 1.0, (0.9, 0.99), eps=1e-20)
    for update in np.random.default_rng(0).normal(size=(6, 5)):
        theirs.grad = -torch.tensor(update)
        reference.step()
        ours += Adam(tau=1e-20, bias_correction=True)(update, state)
    np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["momentum", "adam", "yogi", "adagrad"])
def test_a_huge_update_leaves_the_model_and_the_state_finite(name, dtype):
    federation = Federation(optimizer=OPTIMIZERS[name](), dtype=dtype)
    for _ in range(12):
        model = federation.run_round(["client-0"], sends={"client-0": torch.finfo(dtype).max})
    assert np.isfinite([model, *federation.strategy.parts["optimizer.state"].values()]).all()


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (Cosine(), lambda sgd: SCHEDULERS.CosineAnnealingLR(sgd, 20)),
        (Cosine(final=0.2), lambda sgd: SCHEDULERS.CosineAnnealingLR(sgd, 20, 0.2)),
        (Linear(final=0.2), lambda sgd: SCHEDULERS.LinearLR(sgd, 1.0, 0.2, 20)),
        (Step(), lambda sgd: SCHEDULERS.StepLR(sgd, 7)),
        (Step(every=3, factor=0.5), lambda sgd: SCHEDULERS.StepLR(sgd, 3, 0.5)),
        (Exponential(factor=0.8), lambda sgd: SCHEDULERS.ExponentialLR(sgd, 0.8)),
    ],
)
def test_a_schedule_is_that_of_pytorch(schedule, reference):
    scheduler = reference(sgd := torch.optim.SGD([torch.zeros(1)], 1.0))
    for round_id in range(1, 21):
        assert schedule(round_id, 20) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-11)
        sgd.step()
        scheduler.step()


@pytest.mark.parametrize("schedule", [*(kind() for kind in SCHEDULES.values()), Exponential(1e-300), Step(1, 0.5)])
@pytest.mark.parametrize("rounds", [1, 10**6])
def test_a_schedule_starts_at_one_and_stays_above_zero(schedule, rounds):
    assert schedule(1, rounds) == 1
    assert 0 < schedule(rounds, rounds) <= 1


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"algorithm": "fednova", "clients": {"optimizer": "adam"}}, "fednova cannot run.*clients.optimizer"),
        ({"algorithm": {"name": "fedprox", "mu": -1}}, "algorithm.mu"),
        ({"server": {"optimizer": {"name": "momentum", "beta": 1}}}, "server.optimizer.beta"),
        ({"server": {"optimizer": {"name": "yogi", "tau": 0}}}, "server.optimizer.tau"),
        ({"clients": {"schedule": {"name": "step", "factor": 0}}}, "clients.schedule.factor"),
    ],
)
def test_what_could_not_work_is_refused_before_training(scenario, message):
    with pytest.raises(BadSetting, match=message):
        resolve(scenario)
