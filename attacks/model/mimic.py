from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedwitness.chaincode.records import MAX_ROUNDS
from fedwitness.fl_nodes.weights import Weights

from ..base import CollusionContext
from .vectors import Colluding, Matrix, as_matrix


@dataclass(frozen=True)
class Mimic(Colluding):
    """Colluders all send one honest client's update, so that a robust rule takes its skewed data for the majority's.

    For `warmup` rounds they estimate the direction in which the benign updates vary most, by one step of the power
    method a round, and copy the client that lies furthest along it. Then they keep to that client. This is the
    authors' variant that learns whom to copy, with their default of one round. `victim` names the client instead.
    In a round without their client, they copy the one that lies furthest along the direction.

    Source: Karimireddy, He and Jaggi, "Byzantine-Robust Learning on Heterogeneous Datasets via Bucketing", 2022.
    """

    warmup: Annotated[int, Field(ge=1, le=MAX_ROUNDS)] = 1
    victim: str | None = None

    def check_clients(self, members: Sequence[str], clients: Sequence[str]) -> None:
        if self.victim and self.victim not in members:
            raise ValueError(f"the victim {self.victim!r:.60} is no client of this task")
        if self.victim and (self.victim in clients) == self.sees_honest:
            seen = "honest clients" if self.sees_honest else "colluders"
            raise ValueError(f"with `knowledge: {self.knowledge}` the victim must be one of the {seen}")

    def attack_together(self, updates: dict[str, Weights], context: CollusionContext) -> dict[str, Weights]:
        state, benign = context.state, context.honest or updates
        if state.get("rounds", 0) < self.warmup and _learn_direction(rows := as_matrix(benign), state, context.rng):
            state["copied"] = _furthest(list(benign), rows, state)
        copied = self.victim or state.get("copied")
        copied = copied if copied in benign else _furthest(list(benign), as_matrix(benign), state)
        context.note("pick", copied)
        return dict.fromkeys(updates, benign[copied])


@np.errstate(all="ignore")  # Honest training may have diverged already.
def _furthest(node_ids: list[str], benign: Matrix, state: dict[str, Any]) -> str:
    return node_ids[int(np.argmax(benign @ state["direction"])) if "direction" in state else 0]


@np.errstate(all="ignore")
def _learn_direction(benign: Matrix, state: dict[str, Any], rng: np.random.Generator) -> bool:
    """Average one step of the power method into the state. Returns False if the updates show no direction."""
    rounds = state.get("rounds", 0)
    mean = (rounds * state.get("mean", 0.0) + benign.mean(axis=0)) / (rounds + 1)
    direction = state["direction"] if rounds else rng.standard_normal(len(mean))
    offsets = benign - mean
    step = (offsets @ direction) @ offsets
    if not 0 < (length := np.linalg.norm(step)) < np.inf:
        return False
    direction = rounds * direction + step / length
    state.update(rounds=rounds + 1, mean=mean, direction=direction / np.linalg.norm(direction))
    return True
