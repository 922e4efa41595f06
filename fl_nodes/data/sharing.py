"""Applies a partition, and gives each client test samples to match its training samples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .samples import DataError, DataSet
from .targets import DESCRIPTIONS

Indices = NDArray[np.int64]
# (the data, clients, samples for each or None for all of them, generator) -> each client's training indices
Partition = Callable[[DataSet, int, int | None, np.random.Generator], list[Indices]]


@dataclass(frozen=True, eq=False)
class Share:
    """One client's rows of the training split and of the test split."""

    train: Indices
    test: Indices


def share_out(
    data: DataSet, partition: Partition, clients: int, each: int | None, rng: np.random.Generator
) -> list[Share]:
    """Give each client its training samples by the partition, and test samples like them.

    A client is tested on its own group if the partition goes by groups, and else on its own mix of classes.
    Without classes, it gets a random part of the test split, in proportion to its training samples.
    """
    if getattr(partition, "needs_classes", False) and data.targets != "classes":
        problem = f"this partition goes by class, and the data has {DESCRIPTIONS[data.targets]}"
        raise DataError("data.partition", f"{problem}. Use iid or natural.")
    by_group = getattr(partition, "by_group", False)
    if clients * (1 if by_group else each or 1) > len(data.train):
        raise DataError(
            "data.samples_per_client" if each else "clients.count",
            f"{clients} clients need {clients * (each or 1)} training samples; there are {len(data.train)}",
        )
    trains = [np.asarray(indices) for indices in partition(data, clients, each, rng)]
    if len(trains) != clients or not all(_are_indices(train, len(data.train)) for train in trains):
        raise DataError("data.partition", f"it must give {clients} lists of training indices, none of them empty")
    if by_group and data.train.groups is not None and data.test.groups is not None:
        rows, none = rows_by_group(data.test.groups), np.zeros(0, np.int64)
        return [Share(train, rows.get(data.train.groups[train[0]], none)) for train in trains]
    if data.targets == "classes":
        train_y, test_y, classes = data.train.y, data.test.y, data.classes
    else:
        train_y, test_y, classes = np.zeros(len(data.train), np.int64), np.zeros(len(data.test), np.int64), 1
    held = np.stack([np.bincount(train_y[train], minlength=classes) for train in trains])
    test_sizes = np.bincount(test_y, minlength=classes)
    test_counts = np.stack([apportion(n, held[:, label]) for label, n in enumerate(test_sizes)], axis=1)
    return [Share(*pair) for pair in zip(trains, draw_by_class(test_y, test_counts, rng), strict=True)]


def set_aside(shares: list[Share], total: int, count: int, rng: np.random.Generator) -> tuple[Indices, list[Share]]:
    """Take `count` training samples for the server, unused ones first. Return them, and the shares without them."""
    order = rng.permutation(total)
    is_used = np.isin(order, np.concatenate([share.train for share in shares]))
    spare = order[np.argsort(is_used, kind="stable")]
    chosen = spare[~np.isin(spare, [share.train[0] for share in shares])][:count]  # Each client keeps one.
    if len(chosen) < count:
        raise ValueError(f"the data cannot spare {count} samples for the server. Lower root_samples.")
    is_left = np.ones(total, bool)
    is_left[chosen] = False
    return chosen, [Share(share.train[is_left[share.train]], share.test) for share in shares]


def rows_by_group(groups: NDArray[np.generic]) -> dict[object, Indices]:
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    return dict(zip(names, np.split(order, starts[1:]), strict=True))


def _are_indices(indices: NDArray[np.generic], total: int) -> bool:
    is_list = indices.ndim == 1 and len(indices) > 0 and indices.dtype.kind in "iu"
    return is_list and int(indices.min()) >= 0 and int(indices.max()) < total


def apportion(total: int, shares: NDArray[np.float64] | Indices) -> Indices:
    """Split `total` into whole numbers in these proportions. They are all 0 if no share is above 0."""
    running = np.cumsum(shares)
    edges: Indices = np.rint(running / (running[-1] or 1) * total).astype(np.int64)
    return np.ediff1d(edges, to_begin=edges[0])


def draw_by_class(labels: Indices, counts: Indices, rng: np.random.Generator) -> list[Indices]:
    """Draw `counts[client, label]` random samples of each label for each client."""
    by_class = np.split(_sorting_order(labels), np.bincount(labels, minlength=counts.shape[1]).cumsum())
    drawn = [rng.permutation(rows)[:total] for rows, total in zip(by_class, counts.sum(axis=0), strict=False)]
    owners = np.concatenate([np.repeat(np.arange(len(counts)), own) for own in counts.T])
    return np.split(np.concatenate(drawn)[_sorting_order(owners)], counts.sum(axis=1).cumsum()[:-1])


def _sorting_order(numbers: Indices) -> Indices:
    """Return the stable order of numbers from 0. NumPy sorts small types in linear time."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max(initial=0))), kind="stable")
