"""Frozen, tied and bfloat16 tensors: what a task lists, what travels, and what a client may change."""

import hashlib
import tempfile
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import fedwitness
from fedwitness.chaincode.records import ModelSpec
from fedwitness.errors import BadSetting, FedwitnessError
from fedwitness.experiment import kept_weights
from fedwitness.experiment.learner import Learner
from fedwitness.experiment.start_from import source_digest
from fedwitness.fl_nodes.exchange.store import ModelStore
from fedwitness.fl_nodes.learning.engine import Hyperparameters, UnfitModel
from fedwitness.fl_nodes.weights import UnusableModel
from fedwitness.runs.folder import RunFolder
from fedwitness.runs.timeline import Timeline
from fedwitness.scenarios.schema import Scenario
from tests.support.in_process import play
from tests.support.models import blobs
from tests.support.running import write
from tests.support.silos import Consortium

DATA, SETTINGS = blobs(3), Hyperparameters(1, 32, 0.1)
MODELS = """
    import numpy as np
    import torch
    from torch import nn


    class Tied(nn.Module):
        def __init__(self, classes, input_shape, dtype="float32", width=16, shift=0.0):
            super().__init__()
            self.backbone = nn.Linear(int(np.prod(input_shape)), width).requires_grad_(False)
            self.backbone.bias += shift
            self.again = self.backbone
            self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
            self.second.weight = self.first.weight
            self.head = nn.Linear(width, classes)
            self.to(getattr(torch, dtype))

        def forward(self, x):
            hidden = self.backbone(x.flatten(1).to(self.head.weight.dtype))
            return self.head(hidden + self.second(self.first(hidden).relu()))


    class Own:
        frozen = ["projection"]

        def __init__(self):
            self.arrays = {"w": np.zeros(3), "projection": np.random.normal(size=4)}

        def get_parameters(self):
            return self.arrays

        def set_parameters(self, arrays):
            self.arrays = arrays

        def train(self, x, y):
            self.arrays["w"] += self.arrays["projection"].sum()

        def evaluate(self, x, y):
            return 1.0, 0.5
"""
TRAINED = ["first.weight", "first.bias", "second.bias", "head.weight", "head.bias"]


@pytest.fixture
def learner(tmp_path):
    def build(name="Tied", seed=0, **parameters):
        model = {"name": f"{write(tmp_path / 'models.py', MODELS)}:{name}", **parameters}
        return Learner(Scenario.model_validate({"model": model, "seed": seed}), DATA, will_fork=False)

    return build


def one_round(engine, start):
    engine.set_parameters(start)
    engine.train(DATA.train, SETTINGS, np.random.default_rng(0))
    return {name: values.tolist() for name, values in engine.get_parameters().items()}


def as_released(spec):
    """The same model as release 0.1 declared it, with every name in `tensors`."""
    listed = {tensor.name: tensor for tensor in (*spec.frozen.tensors, *spec.tensors)}
    tied = [listed[first].model_copy(update={"name": name}) for name, first in spec.tied.items()]
    return ModelSpec(name=spec.name, input_mean=[], input_std=[], tensors=[*listed.values(), *tied])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_first_weights_that_wait_in_a_file_are_the_same(learner, monkeypatch, tmp_path, dtype):
    small = learner(dtype=dtype)
    monkeypatch.setattr(kept_weights, "_MOST_IN_MEMORY", 0)
    large = learner(dtype=dtype)
    np.testing.assert_equal(large.frozen_weights(), small.frozen_weights())
    assert one_round(large.engine, large.first_model(large.spec)) == one_round(
        small.engine, small.first_model(small.spec)
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(FedwitnessError, match="Set TMPDIR"):
        learner()


def test_a_task_lists_each_trained_tensor_once_and_pins_the_frozen_file(learner, tmp_path):
    own = learner()
    assert [tensor.name for tensor in own.spec.tensors] == list(own.engine.get_parameters()) == TRAINED
    assert [tensor.name for tensor in own.spec.frozen.tensors] == ["backbone.weight", "backbone.bias"]
    assert own.spec.tied == {
        "again.weight": "backbone.weight",
        "again.bias": "backbone.bias",
        "second.weight": "first.weight",
    }
    store = ModelStore(tmp_path, "server")
    content = store.path(store.save(own.frozen_weights()).sha256).read_bytes()
    assert (hashlib.sha256(content).hexdigest(), len(content)) == (own.spec.frozen.sha256, own.spec.frozen.size)


@pytest.mark.parametrize("name", ["Tied", "Own"])
def test_the_frozen_file_is_fetched_once_and_only_by_a_build_with_other_values(learner, tmp_path, name):
    server, store, fetched = learner(name), ModelStore(tmp_path, "server"), []
    spec, first = server.spec, server.first_model(server.spec)
    store.save(server.frozen_weights())

    def fetch(file):
        fetched.append(file)
        return store.path(file.sha256)

    expected = one_round(server.engine, first)
    assert one_round(learner(name).engine_for(spec, fetch), first) == expected and not fetched
    other = learner(name, seed=1)
    assert other.fits(spec)
    with pytest.raises(BadSetting, match="has other values than the task pins"):
        other.engine_for(spec)
    with pytest.raises(UnusableModel, match="is frozen, and has other values"):
        other.engine_for(spec, lambda file: store.path(store.save(other.frozen_weights()).sha256))
    for _ in range(2):
        assert one_round(other.engine_for(spec, fetch), first) == expected
    np.testing.assert_equal(other.whole_model(spec, first, fetch), server.first_model(as_released(spec)))
    assert fetched == [spec.frozen]


def test_a_task_that_lists_frozen_and_tied_tensors_trains_alike(learner):
    own, other = learner(), learner(seed=1)
    spec = as_released(own.spec)
    assert other.fits(spec) and not learner(width=8).fits(spec) and not learner(width=8).fits(own.spec)
    whole = one_round(other.engine_for(spec), own.first_model(spec))
    assert whole.keys() == {tensor.name for tensor in spec.tensors}
    assert {name: whole[name] for name in TRAINED} == one_round(own.engine, own.first_model(own.spec))


def test_clients_share_the_memory_of_frozen_tensors(learner):
    own, addresses, modules = learner(), set(), []
    for _ in range(3):
        one_round(own.engine, own.first_model(own.spec))
        modules.append(own.engine.state.module)
        addresses.add(torch._C._data_address(modules[-1].backbone.weight))
    assert len(set(modules)) == 3
    assert addresses == {own.frozen_weights()["backbone.weight"].ctypes.data}


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.add_(1),
        lambda layer: layer.weight.data[0].mul_(2),
        lambda layer: layer.weight.numpy().fill(0),
        lambda layer: setattr(layer.weight, "data", layer.weight.data.view(4, 16).t()),
        lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight, False)),
    ],
)
def test_a_write_to_a_frozen_tensor_is_caught_and_reaches_no_other_client(learner, change):
    own = learner()
    expected = one_round(own.engine, first := own.first_model(own.spec))
    change(own.engine.state.module.backbone)
    with pytest.raises(UnfitModel, match=r"training changed 'backbone\.weight'"):
        own.engine.get_parameters()
    assert one_round(own.engine, first) == expected


def test_a_copy_of_the_module_shares_frozen_tensors_until_it_writes(learner):
    own = learner()
    first, copied = own.engine.get_parameters(), own.engine.state.copy()
    frozen = own.frozen_weights()["backbone.weight"]
    assert torch._C._data_address(copied.again.weight) == frozen.ctypes.data
    for parameter in copied.parameters():
        parameter.data.zero_()
    assert frozen.any() and own.engine.state.module.backbone.weight.any()
    np.testing.assert_equal(own.engine.get_parameters(), first)


def test_a_broken_tie_is_caught(learner):
    engine = learner().engine
    engine.state.module.second.weight = nn.Parameter(torch.zeros(16, 16))
    with pytest.raises(UnfitModel, match=r"'second\.weight' is no longer tied to 'first\.weight'"):
        engine.get_parameters()


@pytest.mark.parametrize(
    "keys",
    [
        {"server": {"aggregator": "median"}},
        {"algorithm": "scaffold", "server": {"optimizer": "momentum"}},
        {"defenses": ["norm-clip"], "attacks": [{"name": "scale", "factor": 3, "clients": ["client-0"]}]},
    ],
)
def test_a_bfloat16_model_learns_and_audits_as_valid(tmp_path, keys):
    model = {"name": f"{write(tmp_path / 'models.py', MODELS)}:Tied", "dtype": "bfloat16", "width": 64}
    played = play(tmp_path, model=model, clients={"count": 3, "epochs": 3, "learning_rate": 0.1}, **keys)
    assert played.rounds[-1].accuracy > 0.4 and played.audit().verdict == "valid"
    first, final = fedwitness.load_model(tmp_path, 0), fedwitness.load_model(tmp_path)
    assert {values.dtype.name for values in final.values()} == {"bfloat16"}
    assert {name for name in final if (final[name] != first[name]).any()} == {*TRAINED, "second.weight"}
    assert max(record["size"] for record in fedwitness.ledger(tmp_path)) < 1.1 * sum(final[n].nbytes for n in TRAINED)


def test_a_run_starts_where_another_ended_even_with_another_seeds_backbone(tmp_path):
    keys = {"model": f"{write(tmp_path / 'models.py', MODELS)}:Tied", "rounds": 2, "keep_models": 1}
    earlier = play(tmp_path / "earlier", **keys)
    later = play(tmp_path / "later", **keys | {"seed": 1, "keep_models": "all"}, start_from=str(earlier.folder))
    assert (later.rounds[0].round, later.rounds[0].loss) == (0, earlier.rounds[-1].loss)
    np.testing.assert_equal(fedwitness.load_model(later.folder, 0), fedwitness.load_model(earlier.folder))
    assert later.audit().verdict == "valid"


def test_only_a_silo_with_other_frozen_values_fetches_them_and_each_ends_with_the_whole_model(tmp_path):
    model = {"name": f"{write(tmp_path / 'models.py', MODELS)}:Tied"}
    data = {"name": "mnist-sample", "samples_per_client": 60}
    with closing(Consortium(tmp_path)) as consortium:
        consortium.gateway.configure()
        server = consortium.serving(rounds=1, clients={"count": 2}, model=model)
        same = consortium.client("same", model=model, data=data)
        other = consortium.client("other", model=model | {"shift": 1.0}, data=data)
        consortium.start_with(same, other)
        for silo in same, other, server:
            silo.ends()
        folder = consortium.run_folder()
    frozen = Timeline.read(RunFolder(folder)).task.model.frozen
    holders = [
        silo for silo in (same, other) if ModelStore(silo.state / "nodes", silo.name).path(frozen.sha256).exists()
    ]
    assert holders == [other] and fedwitness.audit(folder).verdict == "valid"
    assert source_digest(folder) == fedwitness.ledger(folder)[-1]["sha256"]
    for silo in same, other:
        (final,) = silo.state.rglob("final.safetensors")
        np.testing.assert_equal(load_file(final), fedwitness.load_model(folder))
    (folder / "ledger").rename(tmp_path / "ledger")  # As before 0.5.0.
    with pytest.raises(fedwitness.InputError, match="Copy the gateway's ledger/ into it"):
        source_digest(folder)
