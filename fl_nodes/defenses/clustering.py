"""Clustering that an audit can replay: on another CPU it gives the same clusters, or has declared a near tie.

A library's clustering does neither, and may change with its version.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .base import RuleContext

Array = NDArray[np.float64]
Labels = NDArray[np.intp]

#: The label of a point that is in no cluster.
NOISE = -1
# Shorter distances count as this, and those that differ by a smaller share as equal. So copies tie on every CPU.
_RESOLUTION = 1e-6
# What rounding may add to a distance however short it is, as it does to 1 minus a cosine.
_ROUNDING = 1e-14
_MOST_SHIFTS = 300


def mean_shift(points: Array) -> Labels:
    """Cluster by mean shift with a flat kernel, seeded from a grid. The densest cluster has the label 0.

    The bandwidth is the mean distance within which a point has half of all points. It uses only operations that
    IEEE 754 fixes to the last bit, in a fixed order, so the same points give the same labels on every CPU.
    """
    reach = np.sort(euclidean(points, points), axis=1)[:, max(2, len(points) // 2) - 1]
    bandwidth = max(math.fsum(reach) / len(points), _RESOLUTION)
    seeds = np.unique(np.rint(points / bandwidth), axis=0) * bandwidth
    found = (_mode(seed, points, bandwidth) for seed in (seeds if len(seeds) < len(points) else points))
    centres: list[tuple[float, ...]] = []
    for _, centre in sorted(filter(None, found), reverse=True):
        if not centres or euclidean(np.array([centre]), np.array(centres)).min() > bandwidth:
            centres.append(centre)
    distances = euclidean(points, np.array(centres))
    return np.where(distances.min(axis=1) <= bandwidth, distances.argmin(axis=1), NOISE)


def _mode(centre: Array, points: Array, bandwidth: float) -> tuple[int, tuple[float, ...]] | None:
    """Move the centre to the mean of the points around it until it rests. Returns their number, and the centre."""
    for _ in range(_MOST_SHIFTS):
        near = points[euclidean(centre[np.newaxis], points)[0] <= bandwidth]
        if not len(near):
            return None
        last, centre = centre, np.array([math.fsum(column) for column in near.T]) / len(near)
        if euclidean(last[np.newaxis], centre[np.newaxis]).item() <= 1e-3 * bandwidth:
            break
    return len(near), tuple(centre)


def euclidean(points: Array, others: Array) -> Array:
    """Return the distance from each point to each of the others, with the same bits on every CPU."""
    squares = (np.square(np.subtract.outer(one, other)) for one, other in zip(points.T, others.T, strict=True))
    return np.asarray(np.sqrt(sum(squares)))


@dataclass
class _Component:
    """Points that are connected at some density, as HDBSCAN's tree is built from its leaves up."""

    members: list[int]
    #: The sum of the densities at which they leave the cluster that they now form.
    leaving: float = 0.0
    #: The most stable clusters within it, and their stability.
    clusters: list[list[int]] = field(default_factory=list)
    stability: float = 0.0


def hdbscan(distances: Array, least: int, context: RuleContext | None = None) -> Labels:
    """Cluster by HDBSCAN, with `least` as both the size of a cluster and the number of neighbours of a core point.

    Links of equal length are made at once, so the order of the points does not matter. All points together are never
    a cluster. The same distances give the same labels on every CPU. Pass the `context` if they may be rounded
    differently.

    Source: Campello, Moulavi and Sander, "Density-Based Clustering Based on Hierarchical Density Estimates", 2013.
    """
    from scipy.cluster.hierarchy import linkage  # Only now, since it is slow to import.

    count = len(distances)
    core = np.sort(distances, axis=1)[:, min(least, count - 1)]
    reach = np.maximum(distances, np.maximum.outer(core, core)).clip(min=_RESOLUTION)
    links = linkage(reach[np.triu_indices(count, 1)], "single")
    gaps = np.diff(links[:, 2]) / links[1:, 2]
    if context:
        context.decides_between(gaps, _RESOLUTION, _ROUNDING / links[1:, 2])
    components = {point: _Component([point]) for point in range(count)}
    for level in np.split(np.arange(count - 1), np.flatnonzero(gaps > _RESOLUTION) + 1):
        joining: dict[Any, list[_Component]] = {}
        for link in level:
            ends = (joining.pop(end, []) or [components.pop(end)] for end in links[link, :2].astype(int).tolist())
            joining[count + link] = [part for parts in ends for part in parts]
        components |= {node: _joined(parts, 1 / links[level[0], 2], least, context) for node, parts in joining.items()}
    labels = np.full(count, NOISE)
    for label, members in enumerate(components.popitem()[1].clusters):
        labels[members] = label
    return labels


def _joined(parts: list[_Component], density: float, least: int, context: RuleContext | None) -> _Component:
    members = [member for part in parts for member in part.members]
    large = [part for part in parts if len(part.members) >= least]
    if len(large) == 1:  # Seen from the root, the cluster only loses some points here.
        leaving = large[0].leaving + (len(members) - len(large[0].members)) * density
        return _Component(members, leaving, large[0].clusters, large[0].stability)
    clusters, stabilities = [], []
    for part in large:
        own = part.leaving - len(part.members) * density
        if context:
            context.decides_between(own, part.stability)
        clusters += [part.members] if own >= part.stability else part.clusters
        stabilities.append(max(own, part.stability))
    return _Component(members, len(members) * density, clusters, math.fsum(stabilities))
