"""What is found before training, what a task pins, and what a client checks before it publishes."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import fedwitness
from fedwitness.fl_nodes.data.samples import DataSet, Samples
from fedwitness.fl_nodes.learning.engine import Hyperparameters, UnfitModel
from fedwitness.fl_nodes.learning.engines import start_engine
from fedwitness.fl_nodes.learning.pooling import DeterministicPooling
from fedwitness.fl_nodes.learning.trial import run_trial
from fedwitness.fl_nodes.weights import values_digest
from tests.support.models import Net, blobs, trained
from tests.support.rules import training_of
from tests.support.running import cli, write

DATA, SETTINGS = blobs(3), Hyperparameters(1, 32, 0.1)


def tried(build, sizes=(97,), settings=SETTINGS, data=DATA):
    engine, tensors = start_engine(build, data, "cpu", 0, settings.batch_size)
    return engine, run_trial(engine, tensors, data.train, settings, sizes)


def published(engine, tensors, data=DATA):
    """A client's model after one round."""
    training = training_of(engine, engine.get_parameters(), tensors, SETTINGS)
    return training.model(training(data.train))


def pinned(build, data=DATA):
    """The names of the frozen tensors, which an honest round must leave as the task pins them."""
    engine, tensors = tried(build, data=data)
    model, frozen = published(engine, tensors, data), [tensor for tensor in tensors if tensor.frozen_sha256]
    assert all(values_digest(model[tensor.name]) == tensor.frozen_sha256 for tensor in frozen)
    return {tensor.name for tensor in frozen}


class Remembering(Net):
    state = 0

    def forward(self, inputs):
        self.state = self.state + self.out.weight.square().mean()
        return super().forward(inputs) * self.state


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Net(3, torch.squeeze), r"batch of one sample: .*\[1, 3\], not \[3\]\. A client with 97 samples"),
        (lambda: Net(3, training_ending=lambda z: z[:, 7]), "in training on a batch of 32 samples: IndexError"),
        (lambda: Net(3, lambda z: z.exp().add_(1)), "in training .* modified by an inplace operation"),
        (lambda: Net(3, torch.Tensor.detach), "in training .* does not require grad"),
        (lambda: Remembering(3), "in training .* backward through the graph a second time"),
    ],
)
def test_a_model_that_would_fail_in_a_round_fails_the_trial(build, message):
    with pytest.raises(UnfitModel, match=message):
        tried(build)


def test_squeeze_runs_where_no_client_has_a_batch_of_one():
    def outcome(ending):
        return trained(tried(lambda: Net(3, ending), [96, 40])[0], DataSet(DATA.train[:96], DATA.test, 3))

    assert len(DATA.test) % 64 == 1  # Evaluation has one.
    assert outcome(torch.squeeze) == outcome(lambda z: z)
    with pytest.raises(UnfitModel, match="batch of one"):
        tried(lambda: Net(3, torch.squeeze), None)


def test_the_trial_uses_the_scenarios_batch_size():
    tried(lambda: Net(3, training_ending=lambda z: z.view(4, -1, 3).flatten(0, 1)), [64], Hyperparameters(1, 8, 0.1))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_the_trial_leaves_no_trace(optimizer):
    def build():
        frozen = nn.Linear(4, 4).requires_grad_(False)
        return nn.Sequential(frozen, nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(), nn.Linear(8, 3))

    engine, _ = tried(build, settings=Hyperparameters(1, 32, 0.1, optimizer))
    assert trained(engine, DATA) == trained(start_engine(build, DATA, "cpu", 0)[0], DATA)


def test_the_command_refuses_squeeze_before_training(tmp_path):
    code = """
        from torch import nn

        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x.flatten(1).squeeze())

        def build():
            return Net(784, 10)
    """
    write(tmp_path / "net.py", code)
    write(tmp_path / "scenario.yaml", "{data: {samples_per_client: 97}, model: 'net.py:build'}")
    assert "batch of one sample" in cli("run", "scenario.yaml", cwd=tmp_path, code=2).stderr


def test_a_frozen_backbone_is_pinned_but_not_its_running_statistics():
    def build():
        convolution = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)
        backbone = nn.Sequential(convolution, nn.BatchNorm2d(4), nn.Flatten(), nn.LazyLinear(5))
        for parameter in backbone.parameters():
            parameter.requires_grad = False
        return nn.Sequential(backbone, nn.Linear(5, 3))

    images = Samples(np.random.default_rng(0).normal(size=(97, 2, 3, 3)), DATA.train.y)
    assert pinned(build, DataSet(images, images, 3)) == {f"0.{n}.{k}" for n in (0, 1, 3) for k in ("weight", "bias")}


class Keeping(Net):
    """Has parameters without gradients, some of which it changes."""

    def __init__(self):
        super().__init__(3)
        self.teacher = copy.deepcopy(self.out).requires_grad_(False)
        self.alias = nn.Parameter(self.out.bias.data, requires_grad=False)
        for name, values in {"mask": [True, False], "order": [1, 0], "scale": 1.0, "steps": 0}.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(values), requires_grad=False))
        self.tied = self.scale

    def forward(self, inputs):
        if self.training:
            self.steps.data += 1
            for old, new in zip(self.teacher.parameters(), self.out.parameters(), strict=True):
                old.data.lerp_(new.data, 1e-5)
        self.alias.data = self.out.bias.data
        return super().forward(inputs)


def test_what_the_model_itself_changes_is_an_ordinary_buffer():
    assert pinned(Keeping) == {"mask", "order", "scale", "tied"}
    _, tensors = tried(Keeping, settings=Hyperparameters(1, 32, 1e-9))
    assert not any(tensor.frozen_sha256 for tensor in tensors if tensor.name.startswith("teacher"))


def test_a_frozen_tensor_that_changes_late_is_never_published():
    class Late(Net):
        def __init__(self):
            super().__init__(3)
            self.codes, self.calls = nn.Parameter(torch.zeros(2), requires_grad=False), 0

        def forward(self, inputs):
            self.calls += 1
            self.codes.data += self.calls == 4
            return super().forward(inputs)

    with pytest.raises(UnfitModel, match="training changed 'codes', which the task pins as frozen"):
        published(*tried(Late))


class Learner:
    buffers, frozen = ["running_var"], ["projection"]

    def __init__(self, change=dict):
        self.change = change
        self.arrays = {"w": np.zeros((3, 2), "f4"), "projection": np.zeros(2), "running_var": np.ones(2, "f4")}

    def get_parameters(self):
        return self.arrays

    def set_parameters(self, arrays):
        self.arrays = arrays

    def train(self, x, y):
        self.arrays = self.change(self.arrays)

    def evaluate(self, x, y):
        return 1.0, 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a | {"w": np.ones((1, 2))}, r"'w' has the shape \(1, 2\), and the task's has \(3, 2\)"),
        (lambda a: a | {"running_var": 1.0}, r"'running_var' has the shape \(\), and the task's has \(2,\)"),
        (lambda a: a | {"w": a["w"] + 1j}, "'w' is complex64, and the task's is float32"),
        (lambda a: a | {"b": a["w"]}, "has a tensor 'b', which the task's model lacks"),
        (lambda a: {"w": a["w"]}, "has no tensor 'projection'"),
        (lambda a: a | {"projection": -a["projection"]}, "changed 'projection', which the task pins as frozen"),
        (lambda a: a | {"running_var": -a["running_var"]}, "made 'running_var' negative"),
        (lambda a: a["none"], "in training on 97 samples: KeyError"),
    ],
)
def test_a_learner_never_publishes_what_the_server_would_exclude(change, message):
    with pytest.raises(UnfitModel, match=message):
        published(*start_engine(lambda: Learner(change), DATA, "cpu", 0))


def test_a_learners_wider_floats_are_published_in_the_tasks_dtypes():
    def widened(arrays):
        return arrays | {"w": np.full((3, 2), 0.1), "running_var": np.full(2, 0.2)}

    engine, tensors = start_engine(lambda: Learner(widened), DATA, "cpu", 0)
    assert [(t.buffer, bool(t.frozen_sha256)) for t in tensors] == [(False, False), (True, True), (True, False)]
    model = published(engine, tensors)
    assert (model["w"] == np.float32(0.1)).all() and model["w"].dtype == model["running_var"].dtype == np.float32


@pytest.mark.parametrize(("attribute", "value"), [("frozen", ["typo"]), ("buffers", [3]), ("frozen", True)])
def test_a_learners_lists_must_name_its_arrays(attribute, value):
    with pytest.raises(UnfitModel, match=f"its attribute `{attribute}`"):
        start_engine(type("Mistaken", (Learner,), {attribute: value}), DATA, "cpu", 0)


NUMPY_LEARNER = """
    import numpy as np

    class Learner:
        frozen = [1]

        def __init__(self, rows: int):
            self.rows, self.arrays = rows, [np.zeros((3, 2)), np.random.default_rng().normal(size=4)]

        def get_parameters(self):
            return self.arrays

        def set_parameters(self, arrays):
            self.arrays = arrays

        def train(self, x, y):
            self.arrays[0] = self.arrays[0][: self.rows] + 1

        def evaluate(self, x, y):
            return 1.0, 0.5
"""


def test_a_run_names_the_client_and_both_shapes(run, tmp_path):
    with pytest.raises(fedwitness.RunFailed, match=r"round 1, the model of client-\d.*\(1, 2\).*\(3, 2\)"):
        run(model={"name": f"{write(tmp_path / 'own.py', NUMPY_LEARNER)}:Learner", "rows": 1})


def test_frozen_values_that_no_seed_repeats_exclude_nobody(run, tmp_path):
    result = run(rounds=1, model={"name": f"{write(tmp_path / 'own.py', NUMPY_LEARNER)}:Learner", "rows": 3})
    assert [record["role"] for record in fedwitness.ledger(result, 1)].count("local") == 3
    assert not fedwitness.ledger(result, 2)[0]["excluded"]


@pytest.mark.parametrize(
    ("kind", "size"), list(itertools.product(["Avg", "Max"], [(1,), (4,), (1, 1), (3, None), (7, 2), (2, 3, 4)]))
)
def test_deterministic_pooling_has_pytorchs_values_and_gradients(kind, size):
    layer, generator = getattr(nn, f"Adaptive{kind}Pool{len(size)}d")(size), torch.Generator().manual_seed(0)
    inputs = torch.randn((2, 3, *(5, 7, 6)[: len(size)]), generator=generator, requires_grad=True)
    expected = layer(inputs)
    with DeterministicPooling() as pooling:
        found = layer(inputs)
    assert pooling.was_needed == (kind == "Max" or set(size) != {1})
    assert not pooling.was_needed or not any("Adaptive" in step for step in backward_steps(found.grad_fn))
    slopes = torch.randn(expected.shape, generator=generator)
    torch.testing.assert_close(*((out, torch.autograd.grad(out, inputs, slopes)) for out in (found, expected)))


def backward_steps(node):
    return [node.name(), *(name for step, _ in node.next_functions for name in backward_steps(step))] if node else []


@pytest.fixture
def determinism():
    """As `device: cuda` sets it."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_under_determinism_training_avoids_pytorchs_adaptive_pooling(determinism):
    steps = set()

    def pooled(z):
        steps.update(backward_steps((scores := nn.functional.adaptive_avg_pool2d(z.view(-1, 3, 4), (3, 1))).grad_fn))
        return scores.flatten(1)

    assert trained(tried(lambda: Net(12, pooled))[0], DATA).test.accuracy > 0.5
    assert steps and not any("Adaptive" in step for step in steps)


def test_an_operation_that_cannot_be_deterministic_fails_the_trial(determinism):
    with pytest.raises(UnfitModel, match=r"PyTorch has no deterministic put_.*one seed"):
        tried(lambda: Net(3, training_ending=lambda z: z.clone().put_(torch.tensor([0]), torch.ones(1))))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_adaptive_pooling_trains_on_a_gpu():
    def build():
        return nn.Sequential(nn.Linear(4, 12), nn.Unflatten(1, (1, 3, 4)), nn.AdaptiveAvgPool2d((3, 1)), nn.Flatten())

    first, second, on_cpu = (trained(start_engine(build, DATA, d, 0)[0], DATA) for d in ("cuda", "cuda", "cpu"))
    assert first == second
    first.assert_close(on_cpu, 1e-2)
