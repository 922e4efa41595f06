"""The built-in partitions, which choose each client's training samples."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from .samples import DataError, DataSet
from .sharing import Indices, apportion, draw_by_class, rows_by_group

Count = Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class Iid:
    """Equal shares, drawn at random."""

    def __call__(self, data: DataSet, clients: int, each: int | None, rng: np.random.Generator) -> list[Indices]:
        return np.array_split(rng.permutation(len(data.train))[: each and each * clients], clients)


@dataclass(frozen=True)
class Dirichlet:
    """Skewed classes: the lower `alpha`, the fewer classes a client holds.

    Each class is shared out in proportions drawn from Dirichlet(alpha), and a client left with nothing
    gets one sample from the largest. With `samples_per_client`, each client draws its mix of classes
    from Dirichlet(alpha) instead, and fills it from the classes that still have samples.

    Source: Yurochkin et al., "Bayesian Nonparametric Federated Learning of Neural Networks", 2019.
    """

    alpha: Annotated[float, Field(ge=1e-6, le=1e9)] = 0.5
    needs_classes: ClassVar[bool] = True

    def __call__(self, data: DataSet, clients: int, each: int | None, rng: np.random.Generator) -> list[Indices]:
        sizes = np.bincount(data.train.y)
        counts = self._by_class(sizes, clients, rng) if each is None else self._by_client(sizes, clients, each, rng)
        return draw_by_class(data.train.y, counts, rng)

    def _by_class(self, sizes: Indices, clients: int, rng: np.random.Generator) -> Indices:
        counts = np.stack([apportion(n, rng.dirichlet(np.full(clients, self.alpha))) for n in sizes], axis=1)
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


@dataclass(frozen=True)
class Shards:
    """The samples, sorted by class, are cut into equal shards, and each client gets `per_client` of them.

    Source: McMahan et al., "Communication-Efficient Learning of Deep Networks from Decentralized Data", 2017.
    """

    per_client: Annotated[int, Field(ge=1)] = 2
    needs_classes: ClassVar[bool] = True

    def __call__(self, data: DataSet, clients: int, each: int | None, rng: np.random.Generator) -> list[Indices]:
        chosen, count = rng.permutation(len(data.train))[: each and each * clients], clients * self.per_client
        if len(chosen) < count or (each or 0) % self.per_client:
            raise DataError("data.partition.per_client", f"{len(chosen)} samples do not make {count} equal shards")
        shards = np.array_split(chosen[np.argsort(data.train.y[chosen], kind="stable")], count)
        return [np.concatenate([shards[n] for n in own]) for own in rng.permutation(count).reshape(clients, -1)]


@dataclass(frozen=True)
class Natural:
    """Each client is one writer, user or group, drawn at random, or one listed file.

    `samples_per_client` caps its share.
    """

    by_group: ClassVar[bool] = True

    def __call__(self, data: DataSet, clients: int, each: int | None, rng: np.random.Generator) -> list[Indices]:
        if data.train.groups is None:
            raise DataError("data.partition", "natural needs writers, users, a `group` column or a list of files")
        rows = list(rows_by_group(data.train.groups).values())
        if clients > len(rows):
            raise DataError("clients.count", f"the data has {len(rows)} groups, which is too few for {clients} clients")
        return [rng.permutation(rows[n])[:each] for n in np.sort(rng.permutation(len(rows))[:clients])]


@dataclass(frozen=True)
class TargetClass:
    """Only the first `holders` clients have the class `target`, as a `share` of their samples.

    The next `copies` clients have the very same samples of it, for an attack to mislabel. Every client's other
    classes are mixed by Dirichlet(alpha), and are taken in file order. Rounding leaves each a little short.

    Source: Severi et al., "Network-Level Adversaries in Federated Learning", 2022.
    """

    target: Count = 0
    holders: Annotated[int, Field(ge=1)] = 1
    share: Annotated[float, Field(gt=0, le=1)] = 0.5
    copies: Count = 0
    alpha: Annotated[float, Field(ge=1e-6, le=1e9)] = 1.0
    needs_classes: ClassVar[bool] = True

    def __call__(self, data: DataSet, clients: int, each: int | None, rng: np.random.Generator) -> list[Indices]:
        if each is None:
            raise DataError("data.samples_per_client", "target-class needs this")
        if self.target >= data.classes or self.holders + self.copies > clients:
            raise DataError("data.partition", f"there are only {data.classes} classes and {clients} clients")
        rows = [np.flatnonzero(data.train.y == label) for label in range(data.classes)]
        taken, shares = np.zeros(data.classes, np.int64), []
        for client in range(clients):
            if client == self.holders:
                taken[self.target] = 0
            own = int(self.share * each + 1e-9) if client < self.holders + self.copies else 0
            others = ((each - own) * rng.dirichlet([self.alpha] * (data.classes - 1))).astype(np.int64)
            ends = taken + np.insert(others, self.target, own)
            if short := [label for label, end in enumerate(ends) if end > len(rows[label])]:
                raise DataError("data.samples_per_client", f"class {short[0]} runs out after {client} clients")
            shares.append(np.concatenate([r[start:end] for r, start, end in zip(rows, taken, ends, strict=True)]))
            taken = ends
        return shares


PARTITIONS = {
    "iid": Iid,
    "dirichlet": Dirichlet,
    "shards": Shards,
    "natural": Natural,
    "target-class": TargetClass,
}
