"""The second experiment of Karimireddy, He and Jaggi (2022), as one loop round our `mimic` and our server's rules.

It has no nodes and no ledger, which would change no update, and so it can follow the authors' order of batches.
"""

import ctypes
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional

import fedwitness
from fedwitness.attacks.model.mimic import Mimic
from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.sets.mnist import Mnist
from fedwitness.fl_nodes.defenses.geometry import squared_distances
from fedwitness.fl_nodes.defenses.krum import krum_scores
from fedwitness.fl_nodes.defenses.registry import AGGREGATORS, DEFENSES
from fedwitness.fl_nodes.defenses.round_data import Candidate, RoundInputs
from fedwitness.fl_nodes.randomness import derive
from fedwitness.fl_nodes.strategy import Rules, Strategy

from .network import BATCH, Network

HONEST, ATTACKERS, RATE = 20, 5, 0.01
CLIENTS = [f"client-{n}" for n in range(HONEST + ATTACKERS)]
# The authors' rules work on gradients, and ours on updates, so each length is theirs times the learning rate.
RULES: dict[str, dict[str, Any]] = {
    "fedavg": {},
    "authors-krum": {"faulty": ATTACKERS},
    "krum": {"faulty": ATTACKERS},
    "median": {},
    "geometric-median": {"iterations": 8, "smoothing": 0.1 * RATE},
    "centered-clipping": {"iterations": 3, "radius": 10 * RATE},
}
_TEST_BATCH = 128
# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class AuthorsKrum(fedwitness.Aggregator):
    """Krum as the authors' code has it. That squares the squared distances, so it often picks another update."""

    faulty: int

    def __call__(self, updates: np.ndarray, weights: np.ndarray, context: fedwitness.RuleContext) -> np.ndarray:
        return updates[krum_scores(squared_distances(updates) ** 2, self.faulty).argmin()]


@dataclass(frozen=True)
class Split:
    """Standardised images, and their labels."""

    x: torch.Tensor
    y: torch.Tensor

    def by_label(self) -> torch.Tensor:
        return self.y.argsort(stable=True)


def read_mnist(folder: Path) -> tuple[Split, Split]:
    def split(samples: fedwitness.Samples) -> Split:
        images = torch.tensor(samples.x, dtype=torch.float32).reshape(-1, 1, 28, 28)
        return Split(images.div_(255).sub_(0.1307).div_(0.3081), torch.tensor(samples.y, dtype=torch.int64))

    data = Mnist().shape(folder)
    return split(data.train), split(data.test)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Half of a step's time would otherwise go to clearing fresh pages."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1):
            ctypes.CDLL(None).mallopt(option, value)


class Training:
    """One run. `model` is the global model as one vector, and `victim` the number of the client that is copied."""

    def __init__(self, data: Split, rule: str, size: int, seed: int, victim: int) -> None:
        keep_freed_memory()
        torch.set_num_threads(1)
        threadpool_limits(1)
        torch.manual_seed(seed)
        self._network, self._data, self._seed = Network(), data, seed
        self._shares = data.by_label().chunk(HONEST)
        self.model = nn.utils.parameters_to_vector(self._network.parameters()).detach().numpy()
        self._attack, self._attack_state = Mimic(victim=CLIENTS[victim]), dict[Any, Any]()
        defenses = [DEFENSES["bucketing"](size)] if size else []
        rules = Rules((AGGREGATORS | {"authors-krum": AuthorsKrum})[rule](**RULES[rule]), defenses)
        self.strategy = Strategy(_task(rule, size, seed, len(self.model)), rules)
        #: What the aggregator remembers, which is all that a run carries besides the model.
        self.state = self.strategy.pipeline.states[rule]

    def epoch(self, number: int, steps: int) -> Iterator[None]:
        """Take the steps of an epoch, counted from 0, and yield after each. Every epoch shuffles each share anew."""
        orders = [
            share[torch.randperm(len(share), generator=torch.Generator().manual_seed(rank**3 + number))]
            for rank, share in enumerate(self._shares)
        ]
        for step in range(steps):
            self._step(number * steps + step + 1, [order[step * BATCH : (step + 1) * BATCH] for order in orders])
            yield

    def accuracy(self, test: Split) -> float:
        """Score the whole batches of the sorted test set, as the authors do. That leaves out 16 nines."""
        self._load().eval()
        batches = [batch for batch in test.by_label().split(_TEST_BATCH) if len(batch) == _TEST_BATCH]
        with torch.no_grad():
            right = sum(int((self._network(test.x[batch]).argmax(1) == test.y[batch]).sum()) for batch in batches)
        return right / (len(batches) * _TEST_BATCH)

    def _step(self, round_id: int, batches: list[torch.Tensor]) -> None:
        self._load().train()
        base, attackers = {"all": self.model}, tuple(CLIENTS[HONEST:])
        honest = {client: {"all": self._update(batch)} for client, batch in zip(CLIENTS, batches, strict=False)}
        rng = np.random.default_rng([self._seed, round_id])
        context = fedwitness.CollusionContext(
            *(round_id, attackers[0], attackers, rng, self._attack_state, {}, 10, base),
            members=tuple(CLIENTS),
            cohort=tuple(CLIENTS),
            honest=honest,
        )
        # The attackers send copies, so what they would have learned themselves is not computed.
        updates = honest | self._attack.attack_together(dict.fromkeys(attackers, base), context)
        candidates = [Candidate(c, 1, dict, load_update=partial(updates[c].get, "all")) for c in CLIENTS]
        outcome = self.strategy.aggregate(RoundInputs(SimpleNamespace(round_id=round_id), CLIENTS, base, candidates))
        self.model = outcome.weights["all"]

    def _update(self, batch: torch.Tensor) -> np.ndarray:
        loss = functional.cross_entropy(self._network(self._data.x[batch]), self._data.y[batch])
        gradients = torch.autograd.grad(-RATE * loss, list(self._network.parameters()))
        return torch.cat([gradient.flatten() for gradient in gradients]).numpy()

    def _load(self) -> nn.Module:
        nn.utils.vector_to_parameters(torch.tensor(self.model), self._network.parameters())
        return self._network


def _task(rule: str, size: int, seed: int, values: int) -> records.Task:
    """Return as much of a task as its rules read."""
    tensor = records.Tensor(name="all", shape=[values], dtype="float32", buffer=False)
    return records.Task.model_construct(
        model=records.ModelSpec(name="network", input_mean=[], input_std=[], tensors=[tensor]),
        cohort_rule=records.CohortRule(
            name="uniform", size=len(CLIENTS), seed=derive(seed, 0, "server", "cohort").hex()
        ),
        aggregator=records.Rule(name=rule, parameters=RULES[rule]),
        defenses=[records.Rule(name="bucketing", parameters={"size": size})] if size else [],
        server_learning_rate=1.0,
        weighting="equal",
        rules_version=records.RULES_VERSION,
    )
