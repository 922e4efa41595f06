"""Aggregators that judge an update by its direction."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from .base import Aggregator, RuleContext, Updates, Vector, require
from .geometry import columns, combine, cosines, gaussian, gram, norm, norms, shrinkage


@dataclass(frozen=True)
class FlTrust(Aggregator):
    """Weights each update by its cosine with the server's own, and gives all the length of that one.

    The server trains on `root_samples` random training samples that no client has, with the clients' settings.
    It goes over them often enough to take as many steps as the median client.

    Source: Cao et al., "FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping", 2021.
    """

    robust = True
    uses_weights = False
    root_samples: Annotated[int, Field(ge=1)] = 100
    filters = True

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        assert context.root_update is not None
        root, lengths = context.root_update.astype(np.float64), norms(updates)
        lengths[lengths == 0] = 1
        cosine = np.array([(row * root).sum() for row in updates]) / lengths / (norm(root) or 1)
        context.has_near_tie |= bool((np.abs(cosine[cosine != 0]) < 1e-12).any())
        context.reject(cosine <= 0)
        trust = np.maximum(cosine, 0)
        return combine(updates, trust * norm(root) / lengths / (trust.sum() or 1))


@dataclass(frozen=True)
class FoolsGold(Aggregator):
    """Gives less weight to clients whose summed updates point the same way as another's.

    With pardoning and the logit of confidence 1, over all coordinates, and with the weights summing to 1.
    It keeps a sum for every client that it has seen.

    Source: Fung, Yoon and Beschastnikh, "The Limitations of Federated Learning in Sybil Settings", 2020.
    """

    remembers = tracks_clients = True
    robust = True
    uses_weights = False
    filters = True

    def check(self, clients: int) -> None:
        require(clients >= 2, "at least 2 updates", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        for node_id, row in zip(context.node_ids, updates, strict=True):
            with np.errstate(over="ignore"):
                context.state[node_id] = np.nan_to_num(context.state.get(node_id, 0) + row)
        histories = [context.state[node_id] for node_id in context.node_ids]
        blocks = (np.stack([history[part] for history in histories]) for part in columns(updates))
        similarity = cosines(sum(map(gram, blocks), np.zeros((len(updates),) * 2)))
        np.fill_diagonal(similarity, 0)
        closest = similarity.max(axis=1)
        pardon = np.divide.outer(closest, np.where(closest > 0, closest, 1))
        similarity *= np.where(np.less.outer(closest, closest), pardon, 1)
        # Exact copies have a cosine of 1 only to within rounding.
        trust = np.clip(1 - similarity.max(axis=1), 0, 1)
        trust[trust < 1e-9] = 0
        trust = np.minimum(trust / (trust.max() or 1), 0.99)
        with np.errstate(divide="ignore"):
            logit = np.log(trust / (1 - trust))
        context.decides_between(logit, -0.5)
        trust = np.clip(logit + 0.5, 0, 1)
        context.reject(trust == 0)
        return combine(updates, trust / (trust.sum() or 1))


@dataclass(frozen=True)
class Flame(Aggregator):
    """Keeps the majority cluster of models by cosine, clips to the median length, averages, and adds noise.

    The cluster is that of HDBSCAN with a minimum size of n/2 + 1 and min_samples 1, which is the first that single
    linkage grows to that size. The noise has the deviation `noise` times the median length. It is drawn from the
    task's public seed, so it gives no privacy, and anyone can audit it.

    Source: Nguyen et al., "FLAME: Taming Backdoors in Federated Learning", 2022.
    """

    robust = True
    uses_weights = False
    noise: Annotated[float, Field(ge=0)] = 0.001
    filters = True

    def check(self, clients: int) -> None:
        require(clients >= 3, "at least 3 updates", clients)

    def __call__(self, updates: Updates, weights: Vector, context: RuleContext) -> Vector:
        admitted = _majority_cluster(1 - cosines(gram(updates, context.global_model)), context)
        context.reject(~admitted)
        lengths = norms(updates)
        bound = float(np.median(lengths))
        mean = combine(updates, admitted * shrinkage(lengths, bound) / admitted.sum())
        return np.asarray(mean + gaussian(context.rng, self.noise * bound, len(mean)))


def _majority_cluster(distances: NDArray[np.float64], context: RuleContext) -> NDArray[np.bool_]:
    count = len(distances)
    firsts, seconds = np.triu_indices(count, 1)
    lengths = distances[firsts, seconds]
    labels, limit = np.arange(count), np.inf
    for link in np.argsort(lengths, kind="stable"):
        one, other = labels[firsts[link]], labels[seconds[link]]
        if one == other:
            continue
        if lengths[link] > limit:
            context.decides_between(lengths[link], limit)
            break
        labels[labels == other] = one
        if np.count_nonzero(labels == one) > count // 2:
            limit = min(limit, lengths[link])
    return np.asarray(labels == np.bincount(labels).argmax())
