"""Ways to share the samples out. No sample goes to two clients, and no client goes without."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from .samples import DataError, DataSet

Indices = NDArray[np.int64]
# (labels, clients, samples for each or None for all of them, generator) -> each client's indices
Partition = Callable[[Indices, int, int | None, np.random.Generator], list[Indices]]


@dataclass(frozen=True)
class Iid:
    """Equal shares, drawn at random."""

    def __call__(
        self, labels: Indices, clients: int, each: int | None, rng: np.random.Generator
    ) -> list[Indices]:
        return np.array_split(rng.permutation(len(labels))[: each and each * clients], clients)


@dataclass(frozen=True)
class Dirichlet:
    """Skewed classes: the lower `alpha`, the fewer classes a client holds.

    Each class is shared out in proportions drawn from Dirichlet(alpha), and a client left with nothing
    gets one sample from the largest. With `samples_per_client`, each client draws its mix of classes
    from Dirichlet(alpha) instead, and fills it from the classes that still have samples.
    """

    alpha: Annotated[float, Field(ge=1e-6, le=1e9)] = 0.5

    def __call__(
        self, labels: Indices, clients: int, each: int | None, rng: np.random.Generator
    ) -> list[Indices]:
        sizes = np.bincount(labels)
        counts = (
            self._by_class(sizes, clients, rng)
            if each is None
            else self._by_client(sizes, clients, each, rng)
        )
        return _deal(labels, counts, rng)

    def _by_class(self, sizes: Indices, clients: int, rng: np.random.Generator) -> Indices:
        counts = np.stack([_apportion(n, rng.dirichlet([self.alpha] * clients)) for n in sizes], axis=1)
        totals = counts.sum(axis=1)
        for empty in np.flatnonzero(totals == 0):
            largest = totals.argmax()
            label = counts[largest].argmax()
            counts[[largest, empty], label] += -1, 1
            totals[[largest, empty]] += -1, 1
        return counts

    def _by_client(self, sizes: Indices, clients: int, each: int, rng: np.random.Generator) -> Indices:
        counts = np.zeros((clients, len(sizes)), np.int64)
        left = sizes.copy()
        for own in counts:
            mix = np.zeros(len(sizes))
            while missing := each - own.sum():
                mix[left == 0] = 0
                if mix.sum() < 1e-12:
                    mix[left > 0] = rng.dirichlet([self.alpha] * np.count_nonzero(left))
                taken = np.minimum(rng.multinomial(missing, mix / mix.sum()), left)
                own += taken
                left -= taken
        return counts


PARTITIONS = {"iid": Iid, "dirichlet": Dirichlet}


@dataclass(frozen=True, eq=False)
class Share:
    train: Indices
    test: Indices


def share_out(
    data: DataSet, partition: Partition, clients: int, each: int | None, rng: np.random.Generator
) -> list[Share]:
    """A client's share of each class of the test split follows its share of that class in training."""
    if clients * (each or 1) > len(data.train):
        raise DataError(
            "data.samples_per_client" if each else "clients.count",
            f"{clients} clients need {clients * (each or 1)} training samples; there are {len(data.train)}",
        )
    trains = partition(data.train.y, clients, each, rng)
    held = np.stack([np.bincount(data.train.y[train], minlength=data.classes) for train in trains])
    test_sizes = np.bincount(data.test.y, minlength=data.classes)
    test_counts = np.stack([_apportion(n, held[:, label]) for label, n in enumerate(test_sizes)], axis=1)
    return [Share(*pair) for pair in zip(trains, _deal(data.test.y, test_counts, rng), strict=True)]


def _apportion(total: int, shares: NDArray[np.float64] | Indices) -> Indices:
    """Whole numbers in these proportions that add up to `total`, or zeros if no share is above 0."""
    running = np.cumsum(shares)
    edges: Indices = np.rint(running / (running[-1] or 1) * total).astype(np.int64)
    return np.ediff1d(edges, to_begin=edges[0])


def _deal(labels: Indices, counts: Indices, rng: np.random.Generator) -> list[Indices]:
    """`counts[client, label]` random samples of each label for each client."""
    piles = [
        np.split(rng.permutation(np.flatnonzero(labels == label)), np.cumsum(counts[:, label]))[:-1]
        for label in range(counts.shape[1])
    ]
    return [np.concatenate(hand) for hand in zip(*piles, strict=True)]
