"""Compares aggregators and defences with their authors' code or a benchmark's: the result, CPU time and peak memory.

PEERS is a folder with a clone of each repository in the table below. Their code needs scikit-learn and hdbscan.
Both sides get the same updates, of a network with one hidden layer that clients trained on the bundled MNIST sample.
The first fifth of the clients attack: they train on one label. Each side runs in its own process, on one thread.
Linux only.
"""

import argparse
import copy
import importlib
import multiprocessing
import re
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from peer_defenses import SIDES as DEFENSE_SIDES
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedwitness.chaincode.records import Tensor
from fedwitness.fl_nodes.data.sets.mnist import MnistSample
from fedwitness.fl_nodes.defenses.base import RuleContext
from fedwitness.fl_nodes.defenses.clustering import hdbscan
from fedwitness.fl_nodes.defenses.geometry import unforeseen
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS

#: A side sets itself up for a job, and returns the function that is measured. That returns the numbers to compare.
Side = Callable[["Job"], Callable[[], Any]]
CLASSES, PIXELS = 10, (1, 28, 28)


@dataclass
class Job:
    """One round's updates, as float32 rows, and the global model that they start from."""

    folder: Path
    seed: int
    model: nn.Sequential
    updates: np.ndarray
    faulty: int
    #: How many random inputs a rule may run each model on.
    samples: int

    @property
    def tensors(self) -> list[Tensor]:
        named = self.model.named_parameters()
        return [Tensor(name=name, shape=list(values.shape), dtype="float32", buffer=False) for name, values in named]

    @property
    def sizes(self) -> np.ndarray:
        """Unequal sample counts, for a rule that weighs by them."""
        return np.arange(1.0, len(self.updates) + 1)

    @property
    def left_out(self) -> int:
        """How many a rule is told to leave out. Any rule finds the attackers, so as many honest clients go too."""
        return 2 * self.faulty

    @property
    def origin(self) -> np.ndarray:
        return parameters_to_vector(self.model.parameters()).detach().numpy()

    def context(self, **more: Any) -> RuleContext:
        clients, rng = [f"client-{n}" for n in range(len(self.updates))], np.random.default_rng(self.seed)
        return RuleContext(1, clients, self.origin, {}, rng, tensors=self.tensors, **more)

    def load(self, repository: str, file: str) -> Any:
        """Import a peer's module without its packages' `__init__`, which import every method and its libraries."""
        root = self.folder / repository
        sys.path.insert(0, str(root))
        for init in root.glob("**/__init__.py"):
            package = ModuleType(".".join(init.parent.relative_to(root).parts))
            vars(package).update(__path__=[str(init.parent)], aggregator_registry=lambda registered: registered)
            sys.modules[package.__name__] = package
        return importlib.import_module(file.removesuffix(".py").replace("/", "."))


@dataclass(frozen=True)
class Comparison:
    rule: str
    peer: str
    ours: Side
    theirs: Side


def aggregator(name: str, settings: Callable[[Job], dict[str, Any]] = lambda job: {}) -> Side:
    def side(job: Job) -> Callable[[], Any]:
        rule, context = AGGREGATORS[name](**settings(job)), job.context()
        return lambda: rule(job.updates, job.sizes, context)

    return side


def flpoison_dnc(job: Job) -> Callable[[], Any]:
    """With the paper's 10,000 coordinates and one iteration, and the same sample as ours."""
    (count, size), random = job.updates.shape, unforeseen(job.context())
    settings = {"subsample_frac": min(1, 10_000.5 / size), "num_iters": 1}
    arguments = SimpleNamespace(num_clients=count, num_adv=job.left_out, algorithm="FedSGD", defense_params=settings)
    rule = job.load("FLPoison", "aggregators/dnc.py").DnC(arguments)
    mock.patch("numpy.random.choice", random.choice).start()
    return lambda: rule.aggregate(job.updates, last_global_model=job.model)


def authors_signguard(job: Job) -> Callable[[], Any]:
    """With the same stretch of coordinates as ours. It takes and returns gradients, which have the other sign."""
    rule, random = job.load("SignGuard", "aggregators/signguard.py").signguard_multiclass(), unforeseen(job.context())
    mock.patch("torch.randint", lambda _, high, size: torch.tensor(random.randint(high + 1, dtype=np.int64))).start()
    # It turns arrays of one index into numbers, which only an older NumPy allows.
    mock.patch("numpy.argwhere", np.flatnonzero).start()
    gradients = list(torch.from_numpy(job.updates).neg_())
    return lambda: -rule.aggregate(gradients, f=job.faulty)[0]


def authors_robust_lr(job: Job) -> Callable[[], Any]:
    count, size = job.updates.shape
    threshold = min(8, -(-2 * count // 5))
    arguments = SimpleNamespace(server_lr=1, device="cpu", robustLR_threshold=threshold, aggr="avg", noise=0)
    module = job.load("Defending-Against-Backdoors-with-Robust-Learning-Rate/src", "aggregation.py")
    rule = module.Aggregation(job.sizes.tolist(), size, None, arguments, None)
    model = nn.ParameterList([torch.zeros(size)])

    def run() -> Any:
        rule.aggregate_updates(model, dict(enumerate(torch.from_numpy(job.updates))), 1)
        return model[0].detach()

    return run


def authors_lasa(job: Job) -> Callable[[], Any]:
    """It keeps one value fewer than it is asked to, so it is asked for one more."""
    lasa, tensors = job.load("LASA", "algorithms/defense/lasa.py").lasa, dict(job.model.named_parameters())
    mock.patch("torch.Tensor.cuda", lambda tensor: tensor).start()
    mock.patch("numpy.argwhere", np.flatnonzero).start()
    size = sum(values.numel() for values in tensors.values() if values.ndim > 1)
    sparsity = 1 - (int(size * (1 - 0.3)) + 1.5) / size
    arguments = SimpleNamespace(sparsity=sparsity, num_selected_users=len(job.updates), lambda_n=1.0, lambda_s=1.0)

    def named(row: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = row.split([values.numel() for values in tensors.values()])
        return {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}

    updates, zero = list(map(named, torch.from_numpy(job.updates))), named(torch.zeros(job.updates.shape[1]))
    return lambda: parameters_to_vector(lasa(updates, zero, arguments).values())


def random_inputs(job: Job) -> list[torch.Tensor]:
    return list(torch.rand(3, job.samples, *PIXELS, generator=torch.Generator().manual_seed(job.seed)))


def together(labels: np.ndarray) -> np.ndarray:
    """Return, for each pair, whether it shares a cluster."""
    return np.equal.outer(labels, labels) & (labels >= 0)


def our_deepsight(part: str) -> Side:
    """Run the whole rule, or only what gives one of its features."""

    def side(job: Job) -> Callable[[], Any]:
        draws, origin = iter(random_inputs(job)), torch.from_numpy(job.origin)

        @torch.no_grad()
        def logits(inputs: torch.Tensor, update: np.ndarray | None = None, client: str | None = None) -> np.ndarray:
            vector_to_parameters(
                origin if update is None else origin + torch.from_numpy(update), job.model.parameters()
            )
            return job.model(inputs).double().numpy()

        models = SimpleNamespace(noise=lambda *_: [next(draws)], logits=logits)
        context = job.context(server_data=SimpleNamespace(run_models=lambda measure: measure(models)))
        rule = AGGREGATORS["deepsight"](samples=job.samples)

        def ensemble() -> np.ndarray:
            features = *rule._output_changes(job.updates, job.tensors), rule._divisions(job.updates, CLASSES, context)
            return together(rule._clusters(*features, context))

        return {
            "whole": lambda: rule(job.updates, np.ones(len(job.updates)), context),
            "NEUPs": lambda: rule._output_changes(job.updates, job.tensors)[0],
            "DDifs": lambda: rule._divisions(job.updates, CLASSES, context),
            "ensemble": ensemble,
        }[part]

    return side


def flpoison_deepsight(part: str) -> Side:
    """It divides whatever the model returns, so its model gets a softmax. It takes models, not updates."""

    def side(job: Job) -> Callable[[], Any]:
        module, model, origin = job.load("FLPoison", "aggregators/deepsight.py"), job.model, job.origin
        sizes = {"num_clients": len(job.updates), "num_classes": CLASSES, "num_channels": 1, "num_dims": PIXELS[1]}
        loading = {"batch_size": 1000, "num_workers": 0, "device": "cpu"}
        settings = {"num_samples": job.samples, "epsilon": 0}
        rule = module.DeepSight(SimpleNamespace(algorithm="FedAvg", defense_params=settings, **sizes, **loading))
        rule.rand_datasets, rule.global_model = random_inputs(job), model.append(nn.Softmax(1))
        ends = job.updates[:, -(CLASSES + model[3].weight.numel()) :].copy()
        rule.ol_updates = [module.ol_from_vector(row, model, flatten=False) for row in ends]
        job.updates += origin
        # It puts models in a NumPy array, which would take a Sequential apart.
        mock.patch.object(nn.Sequential, "__len__", None).start()

        def divisions() -> np.ndarray:
            return rule.get_DDifs(module.prepare_updates("FedAvg", job.updates, model, False)[0])

        def ensemble() -> np.ndarray:
            """As in BackFed: with the library's defaults, and a model in no cluster apart from all others."""
            library = module.hdbscan.HDBSCAN
            module.hdbscan = SimpleNamespace(HDBSCAN=lambda metric="euclidean", **_: library(metric=metric))
            module.dists_from_clust = lambda labels: 1.0 - (together(labels) | np.eye(len(labels), dtype=bool))
            return together(rule.clustering(rule.get_NEUPs_TEs()[0], divisions(), rule.get_cosine_distance()))

        return {
            "whole": lambda: rule.aggregate(job.updates, last_global_model=model) - origin.astype(np.float64),
            "NEUPs": lambda: rule.get_NEUPs_TEs()[0],
            "DDifs": divisions,
            "ensemble": ensemble,
        }[part]

    return side


def clusters(is_ours: bool) -> Side:
    """Cluster three blobs with a point for each client."""

    def side(job: Job) -> Callable[[], Any]:
        rng, count = np.random.default_rng(job.seed), len(job.updates)
        points = rng.normal(size=(count, 10)) + rng.normal(0, 2, (3, 10))[rng.integers(3, size=count)]
        distances, library = cdist(points, points), sys.modules["hdbscan"].HDBSCAN(metric="precomputed")
        return lambda: together(hdbscan(distances, 5, job.context()) if is_ours else library.fit_predict(distances))

    return side


COMPARISONS = [
    Comparison("dnc", "vio1etus/FLPoison", aggregator("dnc", lambda job: {"faulty": job.left_out}), flpoison_dnc),
    Comparison("signguard", "JianXu95/SignGuard", aggregator("signguard"), authors_signguard),
    Comparison(
        "robust-lr",
        "TinfoilHat0/Defending-Against-Backdoors-with-Robust-Learning-Rate",
        aggregator("robust-lr"),
        authors_robust_lr,
    ),
    Comparison("lasa", "JiiahaoXU/LASA", aggregator("lasa"), authors_lasa),
    *(
        Comparison("deepsight", f"vio1etus/FLPoison: {part}", our_deepsight(part), flpoison_deepsight(part))
        for part in ("whole", "NEUPs", "DDifs", "ensemble")
    ),
    Comparison("deepsight", "The library hdbscan: clusters", clusters(is_ours=True), clusters(is_ours=False)),
    *(Comparison(*sides) for sides in DEFENSE_SIDES),
]


def make_job(folder: Path, seed: int, clients: int, hidden: int, samples: int) -> Job:
    source = MnistSample()
    data = source.shape(source.fetch(lambda *_: None))
    x, y = torch.from_numpy(data.inputs(data.train)), torch.from_numpy(data.train.y)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))

    def train(network: nn.Module, steps: int, is_attacker: bool = False) -> torch.Tensor:
        optimizer = torch.optim.SGD(network.parameters(), 0.05)
        for batch in torch.randint(len(x), (steps, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[batch]), y[batch] * (not is_attacker)).backward()
            optimizer.step()
        optimizer.zero_grad()
        return parameters_to_vector(network.parameters()).detach()

    origin, faulty = train(model, 10), clients // 5
    updates = np.empty((clients, len(origin)), np.float32)
    for n, row in enumerate(updates):
        row[:] = train(copy.deepcopy(model), 2, n < faulty) - origin
    return Job(folder, seed, model, updates, faulty, samples)


_forked: list[tuple[Side, Job]] = []


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _measure_last() -> tuple[np.ndarray, float, float]:
    warnings.simplefilter("ignore")
    side, job = _forked[-1]
    job.updates = job.updates.copy()  # Or writing to it would cost the time of copying the parent's pages.
    run = side(job)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    held, started = _resident_bytes("VmRSS"), time.process_time()
    result = run()
    seconds, added = time.process_time() - started, _resident_bytes("VmHWM") - held
    return np.asarray(result, np.float64), seconds, 1 + added / job.updates.nbytes


def measure(side: Side, job: Job) -> tuple[np.ndarray, float, float]:
    """Return the result, the CPU seconds, and the peak memory as a multiple of the updates', those included."""
    _forked[:] = [(side, job)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_measure_last).result()


def main(peers: Path, rules: list[str], seeds: int, **size: int) -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    for module in "scipy.cluster.hierarchy", "scipy.special", "sklearn.cluster", "hdbscan", "matplotlib.pyplot":
        importlib.import_module(module)  # Once, and outside the times.
    chosen = [one for one in COMPARISONS if one.rule in rules]
    found: dict[Comparison, list[list[float]]] = {one: [] for one in chosen}
    for seed in range(seeds):
        job = make_job(peers, seed, **size)
        for one in chosen:
            (ours, *our_costs), (theirs, *their_costs) = measure(one.ours, job), measure(one.theirs, job)
            found[one].append([np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1), *our_costs, *their_costs])
    print(f"{job.updates.shape[0]} updates of {job.updates.shape[1]:,} parameters, {seeds} seeds\n")
    print("| Rule | Peer | Seeds within 1e-5 | Largest difference | Our time / theirs | Our memory | Theirs |")
    print("|---" * 7 + "|")
    for one, rows in found.items():
        gaps, seconds, memory, their_seconds, their_memory = np.array(rows).T
        figures = f"{gaps.max():.1e} | {seconds.sum() / their_seconds.sum():.2f} | {memory.max():.2f}"
        print(f"| `{one.rule}` | {one.peer} | {np.sum(gaps < 1e-5)} | {figures} | {their_memory.max():.2f} |")


if __name__ == "__main__":
    names = list(dict.fromkeys(one.rule for one in COMPARISONS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, metavar="PEERS")
    parser.add_argument("--rules", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--hidden", type=int, default=1258, help="units; the default gives a million parameters")
    parser.add_argument("--samples", type=int, default=100, help="random inputs in each of deepsight's three draws")
    main(**vars(parser.parse_args()))
