"""The peers' half of compare_algorithms.py, which starts it. It imports nothing of fedwitness.

It reads its jobs from a JSON file, and replaces them there by each job's global model after each round.
"""

import json
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import nn

Model = dict[str, torch.Tensor]
#: For each client of a round, the batches of rows that it trains on.
Cohort = dict[str, list[list[int]]]

FILE = Path(sys.argv[1])
REQUEST = json.loads(FILE.read_text())
X, Y, RATE, SIZES = torch.tensor(REQUEST["x"]), torch.tensor(REQUEST["y"]), REQUEST["rate"], REQUEST["sizes"]


class Network(nn.Sequential):
    def __init__(self, weights: Model) -> None:
        super().__init__(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
        self.load_state_dict(weights)

    def loss(self, x: torch.Tensor, y: torch.Tensor, **_: object) -> torch.Tensor:
        return nn.functional.cross_entropy(self(x), y.long())

    def metrics(self, *_: object, **__: object) -> dict[str, Any]:
        """pfl requires this method."""
        return {}

    def fit(self, batches: list[list[int]], optimizer: torch.optim.Optimizer, mu: float = 0.0) -> None:
        start = nn.utils.parameters_to_vector(self.parameters()).detach()
        for batch in batches:
            optimizer.zero_grad()
            distance = (nn.utils.parameters_to_vector(self.parameters()) - start).square().sum()
            (self.loss(X[batch], Y[batch]) + mu / 2 * distance).backward()
            optimizer.step()


def flower(model: Model, cohorts: list[Cohort], strategy: str, **options: float) -> Iterator[Model]:
    """Flower's strategy, with clients in plain PyTorch."""
    from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp import strategy as strategies
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    server, arrays = getattr(strategies, strategy)(**options), ArrayRecord(model)
    for round_id, cohort in enumerate(cohorts, 1):
        nodes, replies = dict(enumerate(cohort, 2)), []
        grid = SimpleNamespace(get_node_ids=nodes.keys)
        for message in server.configure_train(round_id, arrays, ConfigRecord(), grid):
            local, own = Network(message.content["arrays"].to_torch_state_dict()), nodes[message.metadata.dst_node_id]
            mu = message.content["config"].get("proximal-mu", 0)
            local.fit(cohort[own], torch.optim.SGD(local.parameters(), RATE), mu)
            reply = {"arrays": ArrayRecord(local.state_dict()), "metrics": MetricRecord({"num-examples": SIZES[own]})}
            replies.append(Message(RecordDict(reply), reply_to=message))
        arrays, _ = server.aggregate_train(round_id, replies)
        yield arrays.to_torch_state_dict()


def pfl(model: Model, cohorts: list[Cohort], mend_sign: bool) -> Iterator[Model]:
    """pfl's SCAFFOLD, in its own simulation.

    Its variates are the negatives of the paper's, so its correction points the wrong way. `mend_sign` swaps the two.
    """
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.user_state import InMemoryUserStateStorage
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.internal.bridge.pytorch.scaffold import PyTorchSCAFFOLDBridge
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    network, models, bridge = Network(model), [], PyTorchSCAFFOLDBridge

    class KeepModels(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            models.append({name: values.clone() for name, values in network.state_dict().items()})
            return False, Metrics()

    def train(*arguments: Any, local_c: Any, server_c: Any, real: Any = bridge.do_control_variate_sgd) -> None:
        real(*arguments, *((server_c, local_c) if mend_sign else (local_c, server_c)))

    batch_size = len(next(iter(cohorts[0].values()))[0])
    turns = [(client, list(chain(*batches))) for cohort in cohorts for client, batches in cohort.items()]
    numbers = iter(range(len(turns)))
    data = FederatedDataset(lambda n: Dataset((X[turns[n][1]], Y[turns[n][1]]), turns[n][0]), lambda: next(numbers))
    wrapped = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    storage = InMemoryUserStateStorage()
    with mock.patch.object(bridge, "do_control_variate_sgd", staticmethod(train)):
        SCAFFOLD().run(
            SCAFFOLDParams(len(cohorts), len(cohorts), len(cohorts[0]), None, len(SIZES), False, storage),
            SimulatedBackend(data, None),
            wrapped,
            NNTrainHyperParams(local_num_epochs=1, local_learning_rate=RATE, local_batch_size=batch_size),
            NNEvalHyperParams(local_batch_size=None),
            [KeepModels()],
            send_metrics_to_platform=False,
        )
    return iter(models)


def flamby(model: Model, cohorts: list[Cohort]) -> Iterator[Model]:
    """FLamby's SCAFFOLD, which weighs by samples and needs every client in every round."""
    # It imports these for privacy, logs and progress bars, which are not used here.
    sys.modules.update(dict.fromkeys(["opacus", "torch.utils.tensorboard", "tqdm"], mock.Mock()))
    from flamby.strategies.scaffold import Scaffold

    class Loader(list[Any]):
        def __init__(self, client: str) -> None:
            super().__init__((X[batch], Y[batch]) for cohort in cohorts for batch in cohort[client])
            self.dataset = range(SIZES[client])

    loaders, steps = list(map(Loader, SIZES)), len(next(iter(cohorts[0].values())))
    server = Scaffold(loaders, Network(model), nn.CrossEntropyLoss(), torch.optim.SGD, RATE, steps, len(cohorts))
    for _ in cohorts:
        server.perform_round()
        yield server.models_list[0].model.state_dict()


def fednova(model: Model, cohorts: list[Cohort], momentum: float) -> Iterator[Model]:
    """The authors' optimiser. It expects a GPU and a process for each client, so threads on the CPU stand in."""
    from distoptim import FedNova

    barrier, shared = threading.Barrier(len(cohorts[0]), timeout=60), {}

    def all_reduce(tensor: torch.Tensor, **_: object) -> None:
        shared[threading.get_ident()] = tensor.clone()
        barrier.wait()
        tensor.copy_(sum(shared.values()))
        if barrier.wait() == 0:
            shared.clear()
        barrier.wait()

    def client(start: Model, batches: list[list[int]], share: float) -> Model:
        local = Network(start)
        local.fit(batches, optimizer := FedNova(local.parameters(), share, 0, lr=RATE, momentum=momentum))
        optimizer.average()
        return local.state_dict()

    with (
        mock.patch("torch.distributed.all_reduce", all_reduce),
        mock.patch("torch.Tensor.cuda", lambda tensor: tensor),
        ThreadPoolExecutor(barrier.parties) as pool,
    ):
        for cohort in cohorts:
            total = sum(SIZES[name] for name in cohort)
            futures = [pool.submit(client, model, batches, SIZES[name] / total) for name, batches in cohort.items()]
            model, *_ = [future.result() for future in futures]
            yield model


def run_job(first: dict[str, Any], cohorts: list[Cohort], options: dict[str, Any]) -> dict[str, Any]:
    run, label = {
        "flower": (flower, f"Flower {version('flwr')}, {options.get('strategy')}"),
        "pfl": (pfl, f"pfl {version('pfl')}, SCAFFOLD{' with its sign mended' if options.get('mend_sign') else ''}"),
        "flamby": (flamby, "FLamby, Scaffold"),
        "fednova": (fednova, "The authors' code"),
    }[options.pop("peer")]
    models = run({name: torch.tensor(values) for name, values in first.items()}, cohorts, **options)
    return {"peer": label, "models": [{name: values.tolist() for name, values in model.items()} for model in models]}


if __name__ == "__main__":
    sys.path += sys.argv[2:]
    FILE.write_text(json.dumps({name: run_job(**job) for name, job in REQUEST["jobs"].items()}))
