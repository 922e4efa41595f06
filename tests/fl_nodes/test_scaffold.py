"""SCAFFOLD, against the paper's Algorithm 1 written out with the server's variate as a plain mean."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedwitness.errors import BadSetting
from fedwitness.fl_nodes.algorithms.scaffold import Scaffold
from fedwitness.fl_nodes.algorithms.schedules import Constant, Exponential
from fedwitness.fl_nodes.defenses.privacy import ClientDp
from fedwitness.scenarios.resolving import resolve
from tests.support.federation import CLIENTS, COHORTS, DATA, SAMPLES, SETTINGS, Federation, batches, gradient


def paper_round(model, variates, cohort, round_id, rate=0.1):
    """Returns the next model, and changes `variates`."""
    mean, results = np.mean(list(variates.values()), axis=0), []
    for client in cohort:
        local, steps = model.copy(), batches(client, round_id)
        for batch in steps:
            local -= rate * (gradient(local, batch) - variates[client] + mean)
        variates[client] = variates[client] - mean + (model - local) / (len(steps) * rate)
        results.append(local)
    return np.mean(results, axis=0)


def zeros(clients):
    return dict.fromkeys(clients, np.zeros(15))


@pytest.mark.parametrize("schedule", [Constant(), Exponential(0.6)])
def test_it_follows_the_paper_under_partial_participation(schedule):
    federation = Federation(algorithm=Scaffold(), weighting="equal", schedule=schedule)
    model, variates = federation.vector, zeros(CLIENTS)
    for round_id, cohort in enumerate(COHORTS, 1):
        model = paper_round(model, variates, cohort, round_id, 0.1 * schedule(round_id, 5))
        np.testing.assert_allclose(federation.run_round(cohort), model, atol=1e-5)


def test_a_lost_update_leaves_no_trace():
    federation = Federation(algorithm=Scaffold(), weighting="equal")
    model, variates = federation.vector, zeros(CLIENTS)
    for round_id, lost in enumerate([[], ["client-1"], ["client-1", "client-2"], []], 1):
        model = paper_round(model, variates, [client for client in CLIENTS if client not in lost], round_id)
        np.testing.assert_allclose(federation.run_round(CLIENTS, lost=lost), model, atol=1e-5)


def test_all_variates_start_again_when_the_members_change():
    federation = Federation(algorithm=Scaffold(), weighting="equal")
    model, variates = federation.run_round(CLIENTS), zeros(CLIENTS[:3])
    federation.members = CLIENTS[:3]
    for round_id, cohort in enumerate([CLIENTS[:2], CLIENTS[1:3], CLIENTS[:3]], 2):
        model = paper_round(model, variates, cohort, round_id)
        np.testing.assert_allclose(federation.run_round(cohort), model, atol=1e-5)


@pytest.mark.parametrize("weighting", ["equal", "samples"])
@pytest.mark.parametrize("defenses", [[], [ClientDp(0.1, 0.5)]])
def test_the_server_holds_the_mean_of_the_clients_variates(weighting, defenses):
    federation = Federation(algorithm=Scaffold(), weighting=weighting, defenses=defenses)
    for cohort in COHORTS:
        federation.run_round(cohort)
    variates = [trainer.parts["algorithm.state"]["variate"] for trainer in federation.trainers.values()]
    weights = [len(samples) for samples in SAMPLES.values()] if weighting == "samples" else None
    sent = federation.strategy.broadcast(6, CLIENTS)["variate"]
    np.testing.assert_allclose(sent, np.average(variates, axis=0, weights=weights), atol=1e-6)


def test_weighted_by_samples_it_reaches_the_pooled_optimum_which_fedavg_misses():
    def distance_from_optimum(**rules):
        federation = Federation(replace(SETTINGS, epochs=4, batch_size=100, weight_decay=1.0), **rules)
        for cohort in COHORTS + [CLIENTS] * 20:
            model = federation.run_round(cohort)
        return np.abs(gradient(model, DATA.train) + model).max()

    assert distance_from_optimum(algorithm=Scaffold()) < 1e-4 < 1e-2 < distance_from_optimum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_variate_is_wide_and_stays_finite_whatever_a_client_sends(dtype):
    federation = Federation(algorithm=Scaffold(), weighting="equal", dtype=dtype)
    federation.run_round(CLIENTS)
    for _ in range(2):
        federation.run_round(["client-0"], sends={"client-0": torch.finfo(dtype).max / 2})
    sent = federation.strategy.broadcast(4, CLIENTS)["variate"]
    assert sent.dtype == (np.float64 if dtype == torch.float64 else np.float32)
    assert np.isfinite(sent).all()


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({"clients": {"optimizer": "adam"}}, "plain SGD"),
        ({"clients": {"momentum": 0.9}}, "plain SGD"),
        ({"clients": {"count": 3}, "server": {"aggregator": "median"}}, "any rule on the server"),
        ({"defenses": ["server-dp"]}, "any rule on the server"),
    ],
)
def test_it_refuses_what_would_break_its_variates(scenario, message):
    with pytest.raises(BadSetting, match=f"scaffold cannot run.*{message}"):
        resolve(scenario | {"algorithm": "scaffold"})
