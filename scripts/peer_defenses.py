"""The sides on which compare_rules.py compares `bucketing`, `arc`, `fldetector` and `validation-filter`.

FLDetector and Zeno are written for MXNet, which is retired. Their code runs unchanged here, with NumPy in its place.
"""

import contextlib
import io
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np
import torch
from torch.nn.utils import vector_to_parameters

from fedwitness.fl_nodes.data.sets.mnist import MnistSample
from fedwitness.fl_nodes.defenses.geometry import mean_of, unforeseen
from fedwitness.fl_nodes.defenses.registry import DEFENSES
from fedwitness.fl_nodes.learning.engine import Score

if TYPE_CHECKING:
    from compare_rules import Job

Run = Callable[[], Any]
# At the default, Zeno's penalty is too small to change the order of these updates, and would go untested.
_RHO = 3.0
# The learning rate in Zeno's own example.
_RATE = 0.05


class _Array(np.ndarray):
    """An array with the methods of MXNet's that the authors use."""

    def asnumpy(self) -> np.ndarray:
        return np.asarray(self)

    def asscalar(self) -> float:
        return self.item()

    def square(self) -> np.ndarray:
        return self * self


def _replace_mxnet() -> None:
    def giving_arrays(function: Callable[..., Any]) -> Callable[..., _Array]:
        return lambda *arguments, **keys: np.asarray(function(*arguments, **keys)).view(_Array)

    functions = {
        "concat": lambda *arrays, dim: np.concatenate(arrays, dim),
        "array": lambda values, ctx: values,
        "norm": np.linalg.norm,
    } | {name: getattr(np, name) for name in ("dot", "diag", "mean", "zeros_like")}
    nd = SimpleNamespace(**{name: giving_arrays(function) for name, function in functions.items()})
    nd.linalg = SimpleNamespace(inverse=giving_arrays(np.linalg.inv))
    sys.modules["mxnet"] = mock.Mock(nd=nd)
    mock.patch("numpy.warnings", create=True).start()


def _columns(vectors: Any) -> list[_Array]:
    """Return updates as the authors' gradients: columns, of the other sign."""
    return [np.negative(vector, dtype=np.float32).reshape(-1, 1).view(_Array) for vector in vectors]


def _before(job: "Job", name: str, **settings: Any) -> Run:
    rule, context = DEFENSES[name](**settings), job.context()
    return lambda: rule.before(job.updates, np.ones(len(job.updates)), context)


def byzfl_arc(job: "Job") -> Run:
    rule = job.load("byzfl", "byzfl/aggregators/preaggregators.py").ARC(job.faulty)
    return lambda: rule(job.updates)


def authors_bucketing(job: "Job") -> Run:
    """With the same shuffle as ours."""
    sys.modules["torchvision"] = mock.Mock(datasets=SimpleNamespace(MNIST=object, CIFAR10=object))
    wrapper = job.load("byzantine-robust-noniid-optimizer", "utils.py").bucketing_wrapper
    with contextlib.redirect_stdout(io.StringIO()):
        rule = wrapper(SimpleNamespace(n=len(job.updates)), lambda means: [mean.numpy() for mean in means], 2)
    mock.patch("numpy.random.shuffle", unforeseen(job.context()).shuffle).start()
    return lambda: rule(list(torch.from_numpy(job.updates)))


def _loss_of(job: "Job") -> Callable[[np.ndarray], float]:
    """Return what scores a model on 100 samples."""
    source = MnistSample()
    data = source.shape(source.fetch(lambda *_: None))
    samples = data.train[np.random.default_rng(job.seed).permutation(len(data.train))[:100]]
    x, y, origin = torch.from_numpy(data.inputs(samples)), torch.from_numpy(samples.y), job.origin

    def loss(update: np.ndarray) -> float:
        vector_to_parameters(torch.from_numpy(origin + np.asarray(update)), job.model.parameters())
        with torch.no_grad():
            return torch.nn.functional.cross_entropy(job.model(x), y).item()

    return loss


def our_validation_filter(job: "Job") -> Run:
    loss, rule = _loss_of(job), DEFENSES["validation-filter"](faulty=job.left_out, rho=_RHO)
    context = job.context(server_data=SimpleNamespace(evaluate=lambda update, client: Score(loss=loss(update))))

    def run() -> Any:
        rule.before(job.updates, np.ones(len(job.updates)), context)
        return mean_of(job.updates, ~np.isin(range(len(job.updates)), list(context.rejected)))

    return run


def authors_zeno(job: "Job") -> Run:
    """Its one parameter is the update. Its penalty is the rate over `rho_ratio`, times the gradient's mean square."""
    _replace_mxnet()
    zeno, loss, size = job.load("icml2019_zeno", "nd_aggregation.py").zeno, _loss_of(job), job.updates.shape[1]
    held = {"update": np.zeros(size, np.float32).view(_Array)}
    parameter = SimpleNamespace(grad_req="write", data=lambda: held["update"], set_data=lambda v: held.update(update=v))
    net = mock.Mock(side_effect=lambda _: loss(held["update"]), collect_params=lambda: {"all": parameter})
    gradients, ratio = [[column] for column in _columns(job.updates / _RATE)], 1 / (_RHO * _RATE * size)

    def run() -> Any:
        zeno(gradients, net, lambda output, _: output, _RATE, (None, None), ratio, job.left_out)
        return held["update"]

    return run


def _history(job: "Job") -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Make up 11 earlier rounds from the honest updates: 12 models, 11 aggregates, and the last round's updates."""
    rng, honest = np.random.default_rng(job.seed), np.arange(job.faulty, len(job.updates))
    aggregates = [job.updates[rng.choice(honest, 5)].mean(axis=0) for _ in range(11)]
    models = list(np.cumsum([job.origin, *aggregates], axis=0))
    return models, aggregates, job.updates[np.resize(np.roll(honest, 1), len(job.updates))]


def our_fldetector(job: "Job") -> Run:
    """One round with a full window. The result is each client's score, and whether it is left out."""
    (models, aggregates, earlier), rule = _history(job), DEFENSES["fldetector"]()
    context, weights = job.context(), np.ones(len(earlier))
    for context.round_id, (context.global_model, aggregate) in enumerate(zip(models, aggregates, strict=False), 1):
        if context.round_id == len(aggregates):
            rule.before(earlier, weights, context)
        rule.after(aggregate.astype(np.float64), context)
    context.round_id, context.global_model = len(models), models[-1]

    def run() -> Any:
        rule.before(job.updates, weights, context)
        rule.after(mean_of(job.updates, weights > 0), context)
        scores = [context.state["scores"][client][-1][0] for client in context.node_ids]
        return [*scores, *(row in context.rejected for row in range(len(scores)))]

    return run


def authors_fldetector(job: "Job") -> Run:
    """With the same uniform samples as ours. It is written for exactly 100 clients."""
    _replace_mxnet()
    program, (models, aggregates, earlier) = job.load("FLDetector", "train_mnist.py"), _history(job)
    *steps, step = _columns(-np.diff(models, axis=0))
    changes, old, new = _columns(np.diff(aggregates, axis=0)), _columns(earlier), _columns(job.updates)
    mock.patch("numpy.random.uniform", np.random.RandomState(job.context().rng.bit_generator).uniform).start()
    clustered = mock.patch.object(program, "silhouette_score").start()
    net = SimpleNamespace(collect_params=dict)

    def run() -> Any:
        with contextlib.redirect_stdout(io.StringIO()):
            change = program.lbfgs(SimpleNamespace(gpu=0), steps, changes, step)
            _, scores = program.nd_aggregation.simple_mean(old, new, net, 1, job.faulty, change)
            if program.detection1(scores, job.faulty):
                program.detection(scores, job.faulty)
        return [*scores * len(scores), *(1 - clustered.call_args.args[1] if clustered.called else 0 * scores)]

    return run


#: The rule, the peer, our side and theirs.
SIDES = [
    ("bucketing", "epfml/byzantine-robust-noniid-optimizer", lambda job: _before(job, "bucketing"), authors_bucketing),
    ("arc", "LPD-EPFL/byzfl", lambda job: _before(job, "arc", faulty=job.faulty), byzfl_arc),
    ("fldetector", "zaixizhang/FLDetector", our_fldetector, authors_fldetector),
    ("validation-filter", "xcgoner/icml2019_zeno", our_validation_filter, authors_zeno),
]
