"""FedDebug's method: the inputs that it gets, and the models that it can read."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fedwitness
from fedwitness.chaincode.records import ModelSpec, Tensor
from fedwitness.errors import InputError
from fedwitness.forensics import feddebug
from fedwitness.forensics.models import build_model
from tests.support.running import FASHION_MNIST, needs_fashion_mnist, write


def spec_of(model, input_shape, mean=(0,), std=(1,)):
    tensors = [
        Tensor(name=name, shape=list(values.shape), dtype="float32", buffer=False)
        for name, values in model.state_dict().items()
    ]
    return ModelSpec(name="own", input_mean=[*mean], input_std=[*std], tensors=tensors, input_shape=input_shape)


def shares(model, spec, clients=12):
    """All clients have nearly one model, but the fourth has the first layer's weights the wrong way round."""
    rng = np.random.default_rng(0)
    common = {tensor.name: rng.normal(0, 1 / tensor.shape[-1], tensor.shape) for tensor in spec.tensors}
    models = [{name: w * rng.normal(1, 0.01, w.shape) for name, w in common.items()} for _ in range(clients)]
    models[3][spec.tensors[0].name] *= -1
    return feddebug.shares_of_inputs(model, spec, [weights.copy for weights in models], 1, rng)


ONLY_THE_FOURTH = [0, 0, 0, 1] + [0] * 8


@needs_fashion_mnist
def test_it_finds_noisy_clients_of_a_convolutional_model_on_skewed_data(run):
    noisy, partition = ["client-2", "client-7"], {"name": "dirichlet", "alpha": 0.5}
    data = {"name": "fashion-mnist", "path": str(FASHION_MNIST), "partition": partition, "samples_per_client": 300}
    attacks = [{"name": "label-noise", "clients": noisy, "rate": 1.0}]
    result = run(rounds=1, model="cnn", data=data, clients={"count": 11, "epochs": 2}, attacks=attacks, report=False)
    (found,) = fedwitness.localize(result, method="feddebug", faults=2)
    assert found.accused == noisy and min(found.scores[client] for client in noisy) >= 0.9


@pytest.mark.parametrize(
    ("first", "mean", "deviation"),
    [(nn.Conv2d(3, 3, 1), 0, 1), (nn.Linear(32, 32), -2, 255 / 60 * (2 / 3072) ** 0.5)],
    ids=["convolutional", "linear"],
)
def test_a_convolution_gets_standard_normal_inputs_and_linear_layers_the_authors_default(first, mean, deviation):
    model, seen = nn.Sequential(first, nn.Flatten(), nn.Linear(3072, 4)), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    shares(model, spec_of(model, [3, 32, 32], [120] * 3, [60] * 3), clients=4)
    assert (torch.cat(seen).mean().item(), torch.cat(seen).std().item()) == pytest.approx((mean, deviation), abs=0.02)


class Wrapped(nn.Sequential):
    def __init__(self, outputs, wrap):
        super().__init__(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, outputs))
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward(x))


@pytest.mark.parametrize(
    ("outputs", "wrap"),
    [
        (2, lambda scores: scores),
        (2, lambda scores: {"features": None, "logits": scores}),
        (2, lambda scores: SimpleNamespace(logits=scores)),
        (2, lambda scores: namedtuple("Output", "loss logits")(None, scores)),
        (2, lambda scores: (scores, None)),
        (1, lambda scores: scores),
        (1, lambda scores: scores[:, 0]),
        (1, torch.sigmoid),
    ],
)
def test_it_works_on_a_table_whatever_form_the_scores_have(outputs, wrap):
    model = Wrapped(outputs, wrap)
    assert shares(model, spec_of(model, [13])) == ONLY_THE_FOURTH


def test_a_single_output_is_read_as_two_classes():
    logits = torch.tensor([[-2], [0.2], [3]])
    for outputs in logits, logits[:, 0], logits.sigmoid():
        assert feddebug.predicted(outputs).tolist() == [0, 1, 1]


def test_the_scores_are_told_from_other_outputs_by_their_width():
    spec, scores, features = spec_of(nn.Linear(13, 2), [13]), torch.ones(5, 2), torch.ones(5, 64)
    for outputs in (features, scores), {"prediction": scores, "features": features, "loss": torch.ones(())}:
        assert feddebug.scores_in(outputs, spec) is scores


@pytest.mark.parametrize("wrap", [lambda scores: "scores", lambda scores: (scores, -scores)])
def test_an_output_with_no_scores_or_with_several_is_refused(wrap):
    model = Wrapped(2, wrap)
    with pytest.raises(InputError, match="cannot tell the scores"):
        shares(model, spec_of(model, [13]))


def test_a_model_with_one_output_is_built_for_two_classes(tmp_path):
    file = write(tmp_path / "net.py", "import torch\ndef build(classes): return torch.nn.Linear(13, classes - 1)")
    assert build_model(spec_of(nn.Linear(13, 1), [13]), f"{file}:build").out_features == 1


def test_a_layer_need_not_have_the_batch_as_its_first_axis():
    class StepsFirst(nn.Sequential):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).mean(dim=0)

    model = StepsFirst(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 2))
    assert shares(model, spec_of(model, [7, 5])) == ONLY_THE_FOURTH
