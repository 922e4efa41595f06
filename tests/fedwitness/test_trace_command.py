"""`trace` as its users meet it: the command, the function and the debugger, on each kind of folder and model."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedwitness
from fedwitness import InputError
from fedwitness.fl_nodes.data.sets.mnist import SAMPLE_FOLDER, MnistSample
from fedwitness.forensics.tracing.trace import _notes_on_shares
from tests.support.running import cli, write

ATTACKERS = ["client-1", "client-4"]
BACKDOOR = {
    "rounds": 6,
    "data": {"samples_per_client": 300},
    "clients": {"count": 9, "epochs": 2, "decline": [{"clients": ATTACKERS, "rounds": [1]}]},
    "attacks": [{"name": "backdoor", "clients": ATTACKERS, "size": 6}],
    "report": False,
}
OWN_MODEL = """
    from torch import nn

    def build(activation: str = "ReLU"):
        backbone = nn.Linear(784, 32).requires_grad_(False)
        head = nn.BatchNorm1d(32), getattr(nn, activation)(), nn.Linear(32, 10), nn.Softmax(1)
        return nn.Sequential(nn.Flatten(), backbone, *head)
"""


@pytest.fixture(scope="module")
def digits():
    return MnistSample().shape(SAMPLE_FOLDER).test


@pytest.fixture(scope="module")
def stamped(digits, tmp_path_factory):
    x, y = digits[np.flatnonzero(digits.y != 0)[::90]]
    x[:, :, :6, :6] = 255
    np.savez(path := tmp_path_factory.mktemp("inputs") / "wrong inputs.npz", x=x[:, 0], y=y)
    return path


@pytest.fixture(scope="module")
def backdoored(tmp_path_factory):
    return fedwitness.run(BACKDOOR, tmp_path_factory.mktemp("trace") / "run")


@pytest.fixture(scope="module")
def traced(backdoored, stamped):
    return fedwitness.trace(backdoored, stamped)


def test_the_command_prints_what_the_function_returns(backdoored, stamped, traced):
    printed = json.loads(cli("trace", backdoored.folder, "--input", stamped, "--json").stdout)
    assert printed["accused"] == traced.accused == ATTACKERS
    assert printed["contributions"] == pytest.approx(traced.contributions)
    assert printed["model"] == backdoored.final_model and printed["inputs"] == 20
    assert sum(printed["rounds"].values()) == pytest.approx(traced.margins[-1] - traced.margins[0], rel=0.05)
    assert sum(row.share for row in traced.node_rows) == pytest.approx(1)
    assert "Accused: client-1, client-4" in traced._repr_html_()
    assert "No such file" in cli("trace", backdoored.folder, "--input", "none.npz", code=2).stderr


def test_the_margin_is_that_of_the_stored_model(backdoored, stamped, traced):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    model.load_state_dict({name: torch.tensor(values) for name, values in fedwitness.load_model(backdoored).items()})
    with np.load(stamped) as file:
        chances, answers = model((torch.tensor(file["x"]) - 33.32) / 78.57).double().softmax(1).max(1)
        assert traced.wrong_rows == np.flatnonzero(answers.numpy() != file["y"]).tolist()
    assert traced.margins[-1] == pytest.approx(chances.logit()[traced.wrong_rows].mean().item(), abs=1e-3)


def test_evidence_and_a_servers_folder(backdoored, stamped, traced, digits, tmp_path):
    with pytest.raises(InputError, match="--with-local-models"):
        fedwitness.trace(fedwitness.evidence(backdoored, tmp_path / "bare"), stamped)
    evidence = fedwitness.evidence(backdoored, tmp_path / "evidence", with_local_models=True)
    alone = fedwitness.trace(evidence, stamped)
    assert alone.contributions == pytest.approx(traced.contributions) and "no references" in "".join(alone.notes)
    given = fedwitness.trace(evidence, stamped, reference=digits)
    assert given.scores == pytest.approx(traced.scores)
    assert "from one site" in "".join(given.notes) and "from one site" not in "".join(traced.notes)

    (tmp_path / "gateway").mkdir()
    shutil.move(evidence.folder / "ledger", tmp_path / "gateway")
    with pytest.raises(InputError, match="gateway's folder with --ledger"):
        fedwitness.trace(evidence, stamped)
    config = write(tmp_path / "server.yaml", "{address: 127.0.0.1:7001, gateway: 127.0.0.1:7000, data: mnist-sample}")
    deployed = fedwitness.trace(evidence, stamped, ledger=tmp_path / "gateway", scenario=config)
    assert deployed.contributions == traced.contributions and not deployed.accused
    assert "client-1, client-4 raise the wrong class" in deployed.notes[0] and "--reference" in deployed.notes[0]


def test_a_repair_goes_back_to_the_first_round_of_the_accused(backdoored, stamped, tmp_path):
    with fedwitness.debug(backdoored) as debugger:
        debugger.goto(5)
        assert debugger.trace(stamped).accused == debugger.accused == ATTACKERS
        debugger.remove(*debugger.accused)
        assert debugger.localize().accused == debugger.accused != ATTACKERS
        repair = debugger.restart(out=tmp_path / "repair")
    assert (repair.summary["parent"]["round_id"], repair.summary["parent"]["barred"]) == (2, ATTACKERS)
    assert repair.metrics[-1]["backdoor_success"] < 0.05 < 0.5 < backdoored.metrics[-1]["backdoor_success"]


def test_own_code_runs_only_if_it_is_named(digits, run, tmp_path):
    ran = tmp_path / "ran"
    file = write(tmp_path / "net.py", f"{OWN_MODEL}\n    open({str(ran)!r}, 'w').close()")
    result, mislabelled = run(model={"name": f"{file}:build", "activation": "Tanh"}), (digits.x[:9], 5)
    ran.unlink()
    assert "'net.py:build' is not built in" in cli("trace", result.folder, "--input", file, code=2).stderr
    assert not ran.exists()
    for other, cause in (f"{file}:build", "another structure"), ("mlp", "other tensors"):
        with pytest.raises(InputError, match=cause):
            fedwitness.trace(result, mislabelled, model=other)
    found = fedwitness.trace(result, mislabelled, scenario=result.folder / "scenario.yaml")
    assert found.accounted == pytest.approx(1, abs=0.1)
    given = fedwitness.trace(result, mislabelled, model={"name": f"{file}:build", "activation": "Tanh"})
    assert given.contributions == found.contributions


def test_a_built_in_model_has_its_parameters_though_the_data_is_gone(run, tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(60, 12, 12), dtype=np.uint8), np.arange(60) % 2 + 1
    np.savez(path := tmp_path / "data.npz", x=x, y=y)
    result = run(data={"name": "npz", "path": str(path)}, model={"name": "nlafl-fashion", "dropout": 0.5})
    whole = fedwitness.trace(result, path)
    assert whole.references and {mistake.label for mistake in whole.mistakes} <= {"1", "2"}
    np.savez(path, x=x[::-1], y=y)
    assert "not the samples" in fedwitness.trace(result, (x, y)).notes[0]
    path.unlink()
    found = fedwitness.trace(result, (x, y))
    assert "not at hand" in found.notes[0] and found.contributions == pytest.approx(whole.contributions)


def test_a_secure_run_is_traced_by_group_and_is_not_restarted(stamped, tmp_path):
    attack = {"name": "backdoor", "clients": ["client-1"], "size": 6}
    clients = {"count": 12, "epochs": 3}
    changes = {"secure_aggregation": {"groups": 6}, "clients": clients, "attacks": [attack]}
    result = fedwitness.run(BACKDOOR | changes, tmp_path / "run")
    commands = f'trace "{stamped}"', "remove accused", "goto 6", "evaluate", "restart"
    done = cli("debug", result.folder, *(word for command in commands for word in ("-c", command)), code=2)
    assert "Accused: group-1. It stands out" in done.stdout and "hides which members" in done.stdout
    assert "Removed: client-1, client-7. Only evaluate" in done.stdout and "of 10 updates" in done.stdout
    assert "cannot be restarted" in done.stderr


def test_a_margin_that_hardly_changed_explains_its_accounted_part():
    found = SimpleNamespace(unaccounted=0.08, change=0.1, margins=(0.05, 0.15))
    (note,) = _notes_on_shares(found, SimpleNamespace(departures=[]))
    assert "the accounted part says little: +0.08" in note
