"""`start_from` and `load_model`: which weights a task starts with, and how its data is then encoded."""

import hashlib
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from fedwitness.chaincode.records import Tensor
from fedwitness.errors import BadSetting, DamagedLedger, InputError
from fedwitness.experiment.data import load_data
from fedwitness.experiment.learner import Learner
from fedwitness.experiment.start_from import read_source
from fedwitness.fl_nodes.data.encoding import encoding_of
from fedwitness.fl_nodes.exchange.store import ModelStore, file_digest
from fedwitness.fl_nodes.model_file import weights_to_bytes
from fedwitness.fl_nodes.weights import values_digest
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.models import load_model
from fedwitness.scenarios.schema import Scenario
from tests.support.in_process import play
from tests.support.models import blobs
from tests.support.running import write

MODEL = """
    from torch import nn

    def build():
        net = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
        net[3].weight = net[2].weight
        return net.append(nn.Linear(4, 3))
"""
DATA = blobs(3)
BACKBONE = np.arange(4, dtype=np.float32)


@pytest.fixture
def learner(tmp_path):
    def build(weights=None):
        keys = {"model": f"{write(tmp_path / 'net.py', MODEL)}:build"}
        if weights is not None:
            save_file(weights, tmp_path / "start.safetensors")
            keys["start_from"] = str(tmp_path / "start.safetensors")
        scenario = Scenario.model_validate(keys)
        return Learner(scenario, DATA, will_fork=False, source=read_source(scenario))

    return build


def other_weights(learner):
    """All of the model's tensors under their first names, with other values."""
    plain = learner()
    return {
        name: np.asarray(values + 1)
        for name, values in (plain.frozen_weights() | plain.engine.get_parameters()).items()
    }


def without(weights, *starts):
    return {name: values for name, values in weights.items() if not name.startswith(starts)}


def test_a_file_gives_the_first_model_and_the_frozen_values(learner, tmp_path):
    weights = other_weights(learner)
    started = learner(weights)
    first = started.first_model(started.spec)
    np.testing.assert_equal(first | started.frozen_weights(), weights)
    np.testing.assert_equal(started.engine.state.module[0].bias.tolist(), weights["0.bias"].tolist())
    assert all(t.frozen_sha256 == values_digest(weights[t.name]) for t in started.spec.frozen.tensors)
    assert started.start_from.model_dump() == {
        "name": "start.safetensors",
        "sha256": file_digest(tmp_path / "start.safetensors"),
        "first_model_sha256": ModelStore(tmp_path, "server").save(first).sha256,
    }


def test_the_trained_tensors_are_enough_in_any_float_and_under_any_tied_name(learner):
    weights, plain = without(other_weights(learner), "0.", "1.running", "1.num"), learner()
    given = without(weights, "2.weight") | {"3.weight": weights["2.weight"].astype(np.float64)}
    started = learner(given)
    assert started.spec == plain.spec
    np.testing.assert_equal(started.first_model(started.spec), plain.first_model(plain.spec) | weights)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w: without(w, "4."), "lacks the model's trained tensor '4.weight', and 1 more"),
        (lambda w: without(w, "0.bias"), "lacks the model's frozen tensor '0.bias'"),
        (lambda w: without(w, "1.running_var"), "lacks the model's buffer '1.running_var'"),
        (lambda w: {f"net.{name}": values for name, values in w.items()}, "It has 'net.0.bias', which the model lacks"),
        (lambda w: w | {"more": BACKBONE}, "has a tensor 'more', which the model lacks"),
        (lambda w: w | {"4.bias": BACKBONE}, r"has '4.bias' in the shape \[4\], and the model's is \[3\]"),
        (lambda w: w | {"0.bias": np.arange(4)}, "has '0.bias' as int64, and the model's is float32"),
        (lambda w: w | {"0.bias": np.full(4, 1e300)}, "has NaN or infinity in '0.bias', or a value too large"),
        (lambda w: w | {"3.weight": -w["2.weight"]}, "different values for the names of '2.weight'"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_tensors_name(learner, spoil, message):
    with pytest.raises(BadSetting, match=f"^start_from: start.safetensors .*{message}"):
        learner(spoil(other_weights(learner)))


def source(path, begun=None):
    return read_source(Scenario.model_validate({"start_from": str(path)}), begun)


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(BadSetting, match="there is no run folder or safetensors file"):
        source(tmp_path / "none")
    with pytest.raises(BadSetting, match=r"holds no ledger\. Name a run folder"):
        source(tmp_path)
    with pytest.raises(BadSetting, match="is not in the safetensors format"):
        source(write(tmp_path / "model.pt", "a pickle")).weights_for([], {})


def table(tmp_path, rows, header="a,b,label"):
    path = write(tmp_path / "table.csv", "\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return load_data(Scenario.model_validate({"data": {"name": "csv", "path": str(path)}}).data, lambda *a, **k: None)


ROWS = [(n, n % 7, ["ant", "bee", "cat"][n % 3]) for n in range(30)]


@pytest.fixture
def earlier(history, tmp_path):
    """Starts a task on the table `ROWS`, with a frozen and a tied tensor."""
    stored = history.store("server", {"backbone": BACKBONE})
    tensor = Tensor(name="backbone", shape=[4], dtype="float32", buffer=True, frozen_sha256=values_digest(BACKBONE))
    model = history.task_fields()["model"] | {
        "input_mean": [0.0],
        "input_std": [1.0],
        "input_shape": [2],
        "encoding": encoding_of(table(tmp_path, ROWS)).model_dump(),
        "frozen": {"sha256": stored["sha256"], "size": stored["size"], "tensors": [tensor.model_dump()]},
        "tied": {"again": "w"},
    }
    return lambda **changes: history.start(model=model, **changes)


def test_load_model_gives_any_rounds_whole_model_and_verifies_it(earlier, tmp_path):
    history = earlier()
    first = history.weights[history.opening["sha256"]]
    final = history.weights[history.play_to_the_end().opening["sha256"]]
    np.testing.assert_equal(load_model(tmp_path), final | {"backbone": BACKBONE, "again": final["w"]})
    np.testing.assert_equal(load_model(tmp_path, 0)["w"], first["w"])
    assert (
        first["w"][0, 0] < load_model(tmp_path, 1)["w"][0, 0] < load_model(tmp_path, 2)["w"][0, 0] == final["w"][0, 0]
    )
    with pytest.raises(InputError, match="has no round 3"):
        load_model(tmp_path, 3)
    ModelStore(history.nodes, "server").path(history.task.model.frozen.sha256).write_bytes(
        weights_to_bytes({"backbone": -BACKBONE})
    )
    with pytest.raises(DamagedLedger):
        load_model(tmp_path)


def test_a_run_gives_its_final_model_once_it_has_one(earlier, tmp_path):
    history = earlier()
    with pytest.raises(BadSetting, match="has not finished"):
        source(tmp_path)
    final, found = history.play_to_the_end().opening["sha256"], source(tmp_path)
    assert (found.name, found.sha256) == (tmp_path.name, final)
    np.testing.assert_equal(found.load(), load_model(tmp_path))


def test_other_data_gets_the_earlier_runs_scaling_and_class_numbers(earlier, tmp_path):
    earlier().play_to_the_end()
    found, then = source(tmp_path), table(tmp_path, ROWS)
    assert found.aligned(then) is then
    rows = [(b, a + 20, label) for a, b, label in ROWS if label != "ant"]
    data = found.aligned(table(tmp_path, rows, "b,a,label"))
    x, y = (np.concatenate(parts) for parts in zip(data.train, data.test, strict=True))
    read = np.rint(x * then.feature_std + then.feature_mean).astype(int).tolist()
    assert {(b, a, ["ant", "bee", "cat"][n]) for (a, b), n in zip(read, y, strict=True)} == set(rows)
    assert encoding_of(data) == encoding_of(then)
    with pytest.raises(BadSetting, match=r"^start_from: this data cannot be encoded .*dog"):
        found.aligned(table(tmp_path, [*ROWS, *[(1, 1, "dog")] * 5]))


def test_a_run_that_has_begun_needs_no_source_but_refuses_a_changed_one(earlier, tmp_path):
    (path := tmp_path / "files" / "start.safetensors").parent.mkdir()
    path.write_bytes(content := weights_to_bytes({"w": BACKBONE}))
    declared = {"name": path.name, "sha256": hashlib.sha256(content).hexdigest(), "first_model_sha256": "ab" * 32}
    earlier(start_from=declared)
    assert source(path, RunFolder(tmp_path)).declared.model_dump() == declared
    path.write_bytes(weights_to_bytes({"w": -BACKBONE}))
    with pytest.raises(BadSetting, match="has changed since the run began"):
        source(path, RunFolder(tmp_path))
    shutil.rmtree(path.parent)
    np.testing.assert_equal(source(path, RunFolder(tmp_path)).load(), load_model(tmp_path, 0))


def test_privacy_is_not_counted_afresh_on_a_run_and_a_file_gets_other_noise(tmp_path):
    private = {"rounds": 1, "defenses": ["server-dp"]}
    first = play(tmp_path / "first", **private)
    with pytest.raises(BadSetting, match="would not count what first has learned"):
        play(tmp_path / "refused", start_from=str(first.folder), **private)
    save_file(load_model(first.folder, 0), start := tmp_path / "start.safetensors")
    second = play(tmp_path / "second", start_from=str(start), **private)
    np.testing.assert_equal(load_model(second.folder, 0), load_model(first.folder, 0))
    assert second.finish.sha256 != first.finish.sha256


def test_a_rounds_file_is_not_put_on_another_backbone(learner, tmp_path):
    content = weights_to_bytes((first := learner()).first_model(first.spec))
    (path := tmp_path / f"{hashlib.sha256(content).hexdigest()}.safetensors").write_bytes(content)
    scenario = Scenario.model_validate({"model": f"{tmp_path / 'net.py'}:build", "start_from": str(path)})
    with pytest.raises(BadSetting, match="lacks the frozen tensors that it was trained with"):
        Learner(scenario, DATA, will_fork=False, source=read_source(scenario))
