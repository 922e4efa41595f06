"""Algorithms, objectives and frozen tensors between separate silos."""

import json
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwitness
from fedwitness.chaincode import records
from fedwitness.deployment.agreement import agree_with_task
from fedwitness.errors import BadSetting
from fedwitness.plugins.rules import ALGORITHM, declaration
from tests.support.running import first_scenario, write
from tests.support.silos import Consortium

# Each process draws another backbone, so a client can only get the task's from the server.
MODEL = """
    import os, torch
    from torch import nn

    def build(input_shape, classes):
        backbone = nn.Linear(input_shape[0], 2000).requires_grad_(False)
        backbone.weight.normal_(0, 0.05, generator=torch.Generator().manual_seed(os.getpid()))
        return nn.Sequential(backbone, nn.Tanh(), nn.Linear(2000, 8), nn.Linear(8, classes))
"""


OWN_CODE = "import fedwitness\n\nclass Own(fedwitness.Algorithm):\n    pass\n"


def table(path, seed):
    x = np.random.default_rng(seed).normal(seed / 4, 1, (150, 3))
    rows = np.column_stack([x, 1000 + x @ [100, -50, 20]])
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.4f", ",", header="a,b,c,price", comments="")
    return {"name": "csv", "path": str(path), "label": "price"}


def test_scaffold_trains_a_regression_on_a_backbone_that_travels_once_through_restarts(tmp_path):
    shared = {"objective": "regression", "model": f"{write(tmp_path / 'net.py', MODEL)}:build"}
    clients = {"count": 2, "steps": 5, "learning_rate": 0.01, "weight_decay": 1e-4, "schedule": "cosine"}
    with closing(Consortium(tmp_path, secure_aggregation=False)) as consortium:
        consortium.gateway.configure()
        task = {"rounds": 60, "algorithm": "scaffold", "clients": clients, "server": {"optimizer": "momentum"}}
        server = consortium.serving(**shared, **task, data=table(tmp_path / "server.csv", 0))
        silos = [consortium.client(f"client-{n}", **shared, data=table(tmp_path / f"{n}.csv", n + 1)) for n in range(2)]
        consortium.start_with(*silos)
        for silo, text in (server, "round 3: closed"), (silos[0], "round 9: publishes"):
            silo.says(text)
            silo.kill()
            silo.start()
        for silo in *silos, server:
            silo.ends()
        folder, rounds = consortium.run_folder(), consortium.rounds()
    report, whole = fedwitness.audit(folder), fedwitness.load_model(folder)
    assert (report.verdict, report.findings, report.checked["rounds"]) == ("valid", [], 60)
    assert float(rounds[-1]["rmse"]) < 20 < float(rounds[0]["rmse"]) < 200
    for silo in silos:
        final = load_file(silo.state / "final.safetensors")
        assert final.keys() == whole.keys() and all(np.array_equal(final[name], whole[name]) for name in whole)
        assert silo.log.count("fetches the model's frozen tensors") == 1
    assert json.loads((folder / "summary.json").read_text())["metric"] == "rmse"


@pytest.fixture
def agree(history):
    def run(config, **declared):
        return agree_with_task(first_scenario(config), records.Task.model_validate(history.task_fields(**declared)), [])

    return run


def test_a_client_takes_a_built_in_algorithm_from_the_task_but_never_other_code(agree, tmp_path):
    assert agree({}, algorithm={"name": "fedprox", "parameters": {"mu": 0.5}})[1].mu == 0.5
    own = first_scenario(config := {"algorithm": f"{write(tmp_path / 'own.py', OWN_CODE)}:Own"}).algorithm
    assert type(agree(config, algorithm=declaration(ALGORITHM, own))[1]).__name__ == "Own"
    for given, declared in (
        ({}, declaration(ALGORITHM, own)),
        (config, declaration(ALGORITHM, own) | {"source_sha256": "ab" * 32}),
        (config, None),
    ):
        with pytest.raises(BadSetting, match=r"algorithm: the task's algorithm is"):
            agree(given, algorithm=declared)


def test_a_client_must_have_read_its_data_for_the_tasks_objective(agree):
    objective = {"name": "regression", "targets": "numbers", "metric": "mae", "higher_is_better": False}
    with pytest.raises(BadSetting, match="the task's objective is regression"):
        agree({}, objective=objective)
    agreed = agree({"objective": "regression"}, objective=objective | {"parameters": {"metric": "mae"}})[0]
    assert agreed.objective.parameters == {"metric": "mae"}
