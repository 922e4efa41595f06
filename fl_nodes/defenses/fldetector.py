"""Leaves out the clients whose updates do not follow from their earlier ones."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import MAX_ROUNDS

from ..weights import blocks
from .base import LEAST_MAJORITY, CannotRun, Defense, RuleContext, Updates, Vector, require
from .contexts import TaskSize
from .lbfgs import Hessian

# How many uniform samples the gap statistic compares with, as in the authors' code.
_REFERENCES = 10
# Scores are 1 on average. With a smaller deviation than this, they count as equal.
_LEAST_DEVIATION = 1e-3
# What rounding may change in a distance, as a share of it.
_ROUNDING = 1e-7


@dataclass(frozen=True)
class FlDetector(Defense):
    """Predicts each client's update from its last one, and leaves out a cluster of clients that stray further.

    A client's score is its distance from the prediction, over the round's mean distance, averaged over its last
    `window` rounds. If the gap statistic finds more than one cluster of scores, the higher of two is left out of that
    round, from the round `start` on. The paper removes those clients for good and trains anew. Here they are scored
    again in each round, and a cluster of half the clients or more is never left out.

    It keeps each client's last update with the model that it began from, and 2 `window` further vectors.

    Source: Zhang et al., "FLDetector: Defending Federated Learning Against Model Poisoning Attacks via Detecting
    Malicious Clients", 2022.
    """

    robust = remembers = needs_single_updates = tracks_clients = True
    window: Annotated[int, Field(ge=1, le=100)] = 10
    start: Annotated[int, Field(ge=2, le=MAX_ROUNDS)] = 2
    filters = True

    def check_task(self, size: TaskSize) -> None:
        _require_enough(size.clients_per_round)
        if size.rounds < self.start:
            raise CannotRun(f"it would first act in round {self.start}, and the run ends before")

    def before(self, updates: Updates, weights: Vector, context: RuleContext) -> Updates:
        _require_enough(len(updates))
        state, model = context.state, context.global_model.copy()
        last, history = state.setdefault("updates", {}), state.setdefault("scores", {})
        for client, score in _scores(updates, model, context.node_ids, state).items():
            history[client] = [*history.get(client, ()), score][-self.window :]
        for client, update in zip(context.node_ids, updates, strict=True):
            last[client] = context.round_id, model, update.copy()
        rows = np.flatnonzero([client in history for client in context.node_ids])
        if context.round_id >= self.start and len(rows) >= LEAST_MAJORITY:
            scores, errors = np.transpose([np.mean(history[context.node_ids[row]], axis=0) for row in rows])
            context.reject(rows[higher_cluster(scores, math.hypot(*errors), context)])
        return updates

    def after(self, update: Vector, context: RuleContext) -> Vector:
        state, model = context.state, context.global_model.astype(np.float64)
        if "aggregate" in state and (step := model - state["model"]).any():
            state["pairs"] = [*state.get("pairs", ()), (step, update - state["aggregate"])][-self.window :]
        state["model"], state["aggregate"] = model, update.copy()
        return update


def _require_enough(clients: int) -> None:
    """Not the rule's `check`, which would also apply to `after`, where Krum has left a single update."""
    require(clients >= LEAST_MAJORITY, f"at least {LEAST_MAJORITY} updates", clients)


def _scores(
    updates: Updates, model: Vector, node_ids: list[str], state: dict[str, Any]
) -> dict[str, tuple[float, float]]:
    """Return this round's score of each client that has sent an update before, with a bound on its rounding error."""
    last, by_round = state["updates"], defaultdict[int, list[int]](list)
    for row, client in enumerate(node_ids):
        if client in last:
            by_round[last[client][0]].append(row)
    hessian, found = Hessian(state.get("pairs", ())), dict[str, tuple[float, float]]()
    for rows in by_round.values():
        change, error = hessian.times(np.subtract(model, last[node_ids[rows[0]]][1], dtype=np.float64))
        found |= {node_ids[row]: (_distance(updates[row], last[node_ids[row]][2], change), error) for row in rows}
    if len(found) < 2:
        return {}
    mean, mean_error = np.mean(list(found.values()), axis=0).tolist()
    if not 0 < mean < math.inf:
        return {}
    return {
        client: (distance / mean, (error + distance * (_ROUNDING + mean_error / mean)) / mean)
        for client, (distance, error) in found.items()
    }


def _distance(update: Vector, earlier: Vector, change: Vector) -> float:
    total = 0.0
    for block in blocks(len(update)):
        miss = change[block] + earlier[block]
        miss -= update[block]
        total += miss @ miss
    return math.sqrt(total)


def higher_cluster(scores: Vector, noise: float, context: RuleContext) -> Vector:
    """Return the places of the higher of two clusters, if the gap statistic prefers two to one and it is a minority.

    `noise` bounds the length of the scores' rounding error, and so what that can add to any spread.
    """
    order, count = np.argsort(scores, kind="stable"), len(scores)
    whole, least = float(np.std(scores)) * math.sqrt(count), _LEAST_DEVIATION * math.sqrt(count)
    context.decides_between(whole, least, noise)
    if whole < least:
        return order[:0]
    # From NumPy's frozen sampler, so that an auditor with another NumPy draws the same.
    for_one, for_two = np.random.RandomState(context.rng.bit_generator).uniform(size=(2, _REFERENCES, count))
    within_one, within_two = count * for_one.var(axis=1), _split_spreads(np.sort(for_two)).min(axis=1) ** 2
    margin = math.sqrt(1 + 1 / _REFERENCES) * np.log(within_two).std()
    # Gap(1) < Gap(2) - margin, solved for the spread within two clusters.
    share = math.sqrt(within_two.mean() / within_one.mean() / math.exp(margin))
    spreads = _split_spreads(scores[order])
    best = int(spreads.argmin())
    context.decides_between(spreads[best], share * whole, (1 + share) * noise)
    if spreads[best] >= share * whole:
        return order[:0]
    context.decides_between(spreads[best], np.delete(spreads, best), 2 * noise)
    return order[best + 1 :] if 2 * (count - best - 1) < count else order[:0]


def _split_spreads(ordered: Vector) -> Vector:
    """For each cut of sorted values in two, return the root of the squared distances to the two means.

    The least is the exact result of 2-means, which therefore needs no random start.
    """
    count = ordered.shape[-1]
    centred, lower = ordered - ordered.mean(axis=-1, keepdims=True), np.arange(1, count)
    between = centred.cumsum(axis=-1)[..., :-1] ** 2 * count / (lower * (count - lower))
    return np.asarray(np.sqrt(np.maximum((centred**2).sum(axis=-1, keepdims=True) - between, 0)))
