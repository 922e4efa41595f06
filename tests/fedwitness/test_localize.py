import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedwitness
from fedwitness.chaincode.records import ModelSpec, Tensor
from fedwitness.fl_nodes.defenses.claims import Claim
from fedwitness.fl_nodes.defenses.judge import Judge, Scale
from fedwitness.fl_nodes.defenses.traces import Trace, Tracer
from fedwitness.forensics import feddebug
from tests.support.running import ROOT, cli, write

SKEWED = {"rounds": 4, "data": {"partition": {"name": "dirichlet", "alpha": 0.5}}, "clients": {"count": 12}}
NOISY = ["client-2", "client-7"]
NOISE = {"name": "label-noise", "clients": NOISY, "rate": 0.7, "from_round": 2, "to_round": 3}


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    return fedwitness.run(SKEWED | {"attacks": [NOISE]}, tmp_path_factory.mktemp("localize") / "noisy")


def tensor(name, *shape):
    return Tensor(name=name, shape=list(shape), dtype="float32", buffer=False)


def test_it_needs_no_count_and_can_answer_nobody_from_the_public_files(noisy, tmp_path):
    for part in "ledger", "nodes":
        shutil.copytree(noisy.folder / part, tmp_path / part)
    rounds = json.loads(cli("localize", tmp_path, "--json").stdout)["rounds"]
    assert [(one["round_id"], one["accused"]) for one in rounds] == [(1, []), (2, NOISY), (3, NOISY), (4, [])]
    for one in rounds:
        assert len(one["scores"]) == len(one["reasons"]) == 12
        assert [client for client, score in one["scores"].items() if score > 1] == one["accused"]
        assert list(noisy.audit.accused.get(("task-1", one["round_id"]), {})) == one["accused"]
    assert {(finding.code, finding.node_id) for finding in noisy.audit.findings} == {
        ("faulty-update", c) for c in NOISY
    }

    (record,) = fedwitness.ledger(tmp_path, 2, "client-2")
    for copy in tmp_path.glob(f"nodes/*/models/{record['weights_file']}"):
        copy.unlink()
    (found,) = fedwitness.localize(tmp_path, 2)
    assert (found.accused, list(found.unchecked)) == (["client-7"], ["client-2"])
    (other,) = fedwitness.ledger(tmp_path, 3, "client-0")
    for copy in tmp_path.glob(f"nodes/*/models/{other['weights_file']}"):
        copy.write_bytes(b"changed")
    assert "is not the file that client-0 signed" in cli("localize", tmp_path, "--round", 3, code=1).stderr


def test_two_clients_are_too_few_to_tell_and_that_is_not_nobody(run):
    assert "round 1: cannot tell" in cli("localize", run(rounds=1, clients={"count": 2}, report=False).folder).stdout


def test_other_faults(run):
    names = ["scale", "free-ride", "sign-flip", "noise"]
    attacks = [{"name": name, "clients": [f"client-{n}"]} for n, name in enumerate(names)]
    (found,) = fedwitness.localize(run(rounds=1, clients={"count": 11}, attacks=attacks, report=False))
    assert found.accused == [f"client-{n}" for n in range(4)] and found.reasons["client-1"] == "its update is empty"


def test_quarantine_keeps_the_accused_out_for_its_rounds_and_the_audit_replays_it(run):
    result = run(**SKEWED, attacks=[NOISE | {"to_round": 2}], defenses=[{"name": "quarantine", "rounds": 1}])
    held = dict.fromkeys(NOISY, "filtered:quarantine")
    assert [record["excluded"] for record in fedwitness.ledger(result, node="server")[1:]] == [{}, held, held, {}]
    assert (result.audit.verdict, result.summary["metrics"]["quarantine_true_positive_rate"]) == ("valid", 1)


def test_separation_by_hand_in_the_layouts_of_pytorch_and_keras():
    rows = np.array([[1.0, 0, 5], [-1, 0, 5]])
    # Apart, together, across (the rows' length goes from 1 to root 2), and a shift that changes no prediction.
    steps = [[[2, 0, 0], [-2, 0, 0]], [[-1, 0, 0], [0, 0, 0]], [[0, 1, 0], [0, -1, 0]], [[1, 1, 1], [1, 1, 1]]]
    expected = [pytest.approx(1), pytest.approx(-1), pytest.approx(2**0.5 - 1), None]
    for layer, order in (tensor("weight", 2, 3), "C"), (tensor("1", 3, 2), "F"):
        origin, *laid = (np.ravel(values, order) for values in (rows, *steps))
        trace = Tracer([tensor("first", 1, 1), layer, tensor("bias", 2)], np.r_[9, origin, 9, 9])
        assert [trace(np.r_[0.0, step, 0, 0]).separation for step in laid] == expected
    one_logit = Tracer([tensor("weight", 1, 2), tensor("bias", 1)], np.array([3.0, 4, 9]))
    assert one_logit(np.array([-0.3, -0.4, 0])).separation == pytest.approx(-1)


FIGURES = st.none() | st.floats(0, 1)
TRACES = st.builds(Trace, st.floats(0), st.floats(1e-100, 1e100), st.none() | st.floats(-1, 1))
CLAIMS = st.builds(Claim, st.integers(0, 10**10), FIGURES, FIGURES, st.none() | st.floats(1, 1e15))
SCALES = st.none() | st.builds(Scale, st.floats(0, 1e300), st.floats(0, 1e100))


@given(st.lists(st.tuples(TRACES, CLAIMS), min_size=3, max_size=9), SCALES)
def test_any_round_gets_finite_scores_whatever_the_order(clients, first):
    def verdicts(some):
        return Judge([tensor("weight", 3, 70)], np.ones(210)).verdicts(*zip(*some, strict=True), first)

    assert all(0 <= verdict.score <= 100 and verdict.reason for verdict in verdicts(clients))
    assert verdicts(clients[::-1])[::-1] == verdicts(clients)


def test_feddebug_accuses_as_many_as_it_is_told(noisy):
    found = fedwitness.localize(noisy, method="feddebug", faults=2)
    assert [len(one.accused) for one in found] == [2] * 4
    assert all(sum(one.scores.values()) == pytest.approx(2) for one in found)
    assert fedwitness.localize(noisy, 2, method="feddebug", faults=2) == found[1:2]
    for options in ["--method", "feddebug"], ["--faults", 2], ["--round", 5], ["--method", "fedbug"]:
        cli("localize", noisy.folder, *options, code=2)


@given(arrays(bool, st.tuples(st.integers(4, 7), st.integers(1, 30))), st.integers(1, 3))
def test_leaving_one_out_is_the_papers_largest_intersection(active, faults):
    left, accused = list(range(len(active))), []
    for _ in range(faults):
        shared = {out: active[[n for n in left if n != out]].all(axis=0).sum() for out in left}
        accused.append(max(left, key=lambda out: (shared[out], out)))
        left.remove(accused[-1])
    assert feddebug.leave_out(active, faults) == accused


def test_feddebugs_inputs_and_activations():
    spec = ModelSpec(name="", input_mean=[51], input_std=[102], tensors=[tensor("w", 1)], input_shape=[3, 32, 32])
    inputs = feddebug.random_inputs(spec, 10, np.random.default_rng(0)) * 0.4 + 0.2
    assert inputs.abs().max() == pytest.approx(0.0442, abs=1e-4)
    # Too few agree; a first set; that set again; it and a second one.
    assert feddebug.selected(
        np.array([[0, 0, 1, 1, 2, 2], [5, 5, 5, 1, 2, 3], [4, 4, 4, 0, 0, 1], [1, 1, 1, 2, 2, 2]])
    ) == [1, 3]
    model = torch.nn.Sequential(torch.nn.Linear(1, 4, bias=False), torch.nn.Linear(4, 2, bias=False))
    model.load_state_dict({"0.weight": torch.tensor([[-5.0], [0.02], [0.04], [10]]), "1.weight": torch.ones(2, 4)})
    assert feddebug.active_neurons(model, torch.ones(1, 1)).tolist() == [[False, False, True, True, False, False]]


def test_a_model_of_the_users_own_is_loaded_only_from_a_file_that_they_name(run, tmp_path):
    source = "import pathlib\npathlib.Path(__file__).with_name('loaded').touch()\n"
    file = write(tmp_path / "my_model.py", source + (ROOT / "examples/my_model.py").read_text())
    attacks = [{"name": "label-noise", "clients": ["client-1"], "rate": 1.0}]
    folder = run(model=f"{file}:build", clients={"count": 5}, attacks=attacks, report=False).folder
    (tmp_path / "loaded").unlink()
    assert "round 2: client-1" in cli("localize", folder, cwd=tmp_path).stdout
    method = "localize", folder, "--method", "feddebug", "--faults", 1
    assert "--model" in cli(*method, cwd=tmp_path, code=2).stderr and not (tmp_path / "loaded").exists()
    assert "round 2: client-" in cli(*method, "--model", "my_model.py:build", cwd=tmp_path).stdout
