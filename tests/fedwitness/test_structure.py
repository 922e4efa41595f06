"""A task pins its model's structure: other networks are told apart, and the same one always passes."""

import random
from itertools import count

import numpy as np
import pytest
import torch

from fedwitness.chaincode.records import ModelSpec
from fedwitness.deployment.agreement import require_task_model
from fedwitness.errors import BadSetting
from fedwitness.experiment.learner import Learner
from fedwitness.experiment.structure import declared_parameters, has_structure, structure_mismatch
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.scenarios.schema import Scenario
from fedwitness.settings.groups import PlugIn

NET = """
import random
import torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.a, self.norm, self.b, self.c = nn.Linear(144, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.act, self.drop = nn.ReLU(), nn.Dropout(rate)

    def forward(self, x):
        h = self.act(self.norm(self.a(x.flatten(1))))
        h = h + torch.tanh(self.b(h))
        return self.c(self.drop(h))

def build(rate=0.2, weights_path=""):
    return Net(rate)
"""
LEARNER = """
import numpy as np

class build:
    def get_parameters(self): return [np.zeros(3)]
    def set_parameters(self, parameters): pass
    def train(self, x, y): return np.tanh(x)
    def evaluate(self, x, y): return 1.0, 0.5
"""
OTHER_CODE = "\nUNUSED = 1\n"
BY_VALUE = NET.replace("h = h + ", "h = h / 2 if h.mean() > 0.4 else h\n        h = h + ")
BY_CHANCE = NET.replace("h = h + ", "h = h / 2 if random.random() > 0.5 else h\n        h = h + ")
SCRIPTED = NET.replace("return Net(rate)", "return torch.jit.script(Net(rate))").replace("BatchNorm1d", "LayerNorm")


def data_of(seed):
    rng = np.random.default_rng(seed)
    samples = Samples(rng.integers(256, size=(40, 1, 12, 12), dtype=np.uint8), np.arange(40) % 3)
    return DataSet(samples, samples, 3, np.array([100.0 + seed]), np.array([50.0]))


@pytest.fixture
def learner(tmp_path):
    """Builds a model from its code or name, each time from another file, seed, batch size and data."""
    numbers = count()

    def build(code, **parameters):
        number, name = next(numbers), code
        if "\n" in code:
            (file := tmp_path / f"model_{number}.py").write_text(code)
            name = f"{file}:build"
        keys = {"model": {"name": name, **parameters}, "seed": number, "clients": {"batch_size": 4 + number}}
        return Learner(Scenario.model_validate(keys), data_of(number), will_fork=False)

    return build


def with_torch(spec, version):
    return spec.model_copy(update={"structure": spec.structure.model_copy(update={"libraries": {"torch": version}})})


@pytest.mark.parametrize(
    "change",
    [
        ("nn.ReLU()", "nn.Tanh()"),
        ("torch.tanh(", "F.relu("),
        ("rate=0.2", "rate=0.3"),
        ("h = h + torch", "h = torch"),
        ("self.b(h)", "self.b(h.detach())"),
        ("BatchNorm1d(8)", "BatchNorm1d(8, momentum=0.5)"),
        ("h = h + ", "h = h.clone()\n        h[:, :2].mul_(2)\n        h = h + "),
    ],
)
def test_another_network_with_the_same_tensors_is_refused(learner, change):
    pinned, own = learner(NET).spec, learner(NET.replace(*change))
    assert own.fits(pinned) and has_structure(own.spec, pinned) is False
    with pytest.raises(BadSetting, match="but another structure"):
        require_task_model(own, pinned, pytest.fail)


@pytest.mark.parametrize(
    "change",
    [
        ("nn.ReLU()", "nn.ReLU(inplace=True)"),
        ("self.act(", "torch.relu("),
        ("x.flatten(1)", "x.to(x.device).view(len(x), -1).contiguous()"),
        ("h + torch.tanh(self.b(h))", "self.b(h).tanh() + h"),
        ("self.drop(h)", "F.dropout(h, 0.2, self.training)"),
        ("return Net(rate)", "net = Net(rate)\n    net.compile(backend='eager')\n    return net"),
    ],
)
def test_the_same_network_in_other_words_passes(learner, change):
    pinned, own = learner(NET).spec, learner(NET.replace(*change)).spec
    assert own.structure.source_sha256 != pinned.structure.source_sha256
    assert has_structure(own, pinned) is True


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("code", [BY_VALUE, BY_CHANCE, SCRIPTED, LEARNER], ids=["value", "chance", "script", "own"])
def test_without_a_fixed_trace_the_source_is_pinned(learner, code):
    pinned = learner(code).spec
    assert pinned.structure.trace_varies or not pinned.structure.trace_sha256
    assert has_structure(learner(f'"""Ours."""\n# A comment.\n{code}').spec, pinned) is True
    other = learner(code.replace("tanh", "sin")).spec
    assert "other code or parameters" in structure_mismatch(other, pinned)
    assert has_structure(other, pinned) is (None if pinned.structure.trace_varies else False)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_told_passes_with_a_warning(learner):
    plain, other = learner(NET).spec, learner(NET.replace("tanh", "sin"))
    released = ModelSpec(**plain.model_dump(exclude={"structure"}))
    for own, pinned, why in (
        (other, with_torch(plain, "1.0"), "made with torch '1.0'"),
        (other, released, "does not pin"),
        (learner(SCRIPTED), learner(NET.replace("BatchNorm1d", "LayerNorm")).spec, "no fixed trace"),
        (learner(BY_CHANCE + OTHER_CODE), learner(BY_CHANCE).spec, "no fixed trace"),
    ):
        require_task_model(own, pinned, (lines := []).append)
        assert has_structure(own.spec, pinned) is None and why in lines[0]


def test_a_model_that_reads_its_values_must_still_give_the_fixed_trace_of_the_task(learner):
    pinned, guarded = learner(NET).spec, NET.replace("h = h + ", "assert h.isfinite().all()\n        h = h + ")
    assert structure_mismatch(learner(guarded).spec, pinned) is None
    assert "another structure" in structure_mismatch(learner(guarded.replace("tanh", "sin")).spec, pinned)


def test_the_same_source_passes_whatever_its_trace_and_its_paths(learner):
    pinned = learner(NET, weights_path="/srv/north/w.pt").spec
    pinned = pinned.model_copy(update={"structure": pinned.structure.model_copy(update={"trace_sha256": "0" * 64})})
    assert has_structure(learner(NET, weights_path="/home/south/ours.pt", rate=0.2).spec, pinned) is True
    assert has_structure(learner(NET, rate=0.5).spec, pinned) is False
    assert "north" not in pinned.model_dump_json()


def test_a_built_in_model_declares_its_parameters(learner):
    pinned = learner("nlafl-fashion", dropout=0.5).spec
    assert has_structure(learner(pinned.name, **pinned.parameters).spec, pinned) is True
    assert "Name nlafl-fashion here with {'dropout': 0.5}" in structure_mismatch(learner(pinned.name).spec, pinned)
    assert declared_parameters(PlugIn.check({"name": "nlafl-dbpedia", "glove": "ann/g.txt"})) == {"glove": "g.txt"}


def test_tracing_changes_no_weight_and_no_generator():
    exec(BY_CHANCE, names := {})
    engine, _ = start_engine(names["build"], data_of(0), "cpu", 0)

    def state():
        weights = {name: values.tolist() for name, values in engine.get_parameters().items()}
        return weights, random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    assert engine.trace().sha256 and state() == before
