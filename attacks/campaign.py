"""An attack with its targets and its rounds: one entry of a scenario's `attacks`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np

from fedwitness.fl_nodes.randomness import generator

from .base import Attack

Value = TypeVar("Value")
Transfers = Literal["upload", "download", "both"]


class AttackFailed(Exception):
    """An attack raised, or returned something that its hook does not allow."""


@dataclass(frozen=True)
class Campaign:
    index: int
    name: str
    attack: Attack
    clients: tuple[str, ...]
    from_round: int
    to_round: int
    direction: Transfers
    seed: int
    extra: Mapping[str, Any]

    @cached_property
    def targets(self) -> frozenset[str]:
        return frozenset(self.clients)

    def is_active(self, round_id: int) -> bool:
        return self.from_round <= round_id <= self.to_round

    def rng(self, round_id: int, node_id: str, purpose: str) -> np.random.Generator:
        return generator(self.seed, round_id, node_id, f"attack/{self.index}/{purpose}")

    def for_one_node(self) -> "Campaign":
        """A private copy, so that what an attack remembers does not depend on who shares a process."""
        clone = copy.copy(self)
        vars(clone).update(attack=copy.deepcopy(self.attack), extra=copy.deepcopy(self.extra))
        return clone

    def call(self, hook: str, value: object, context: object, check: Callable[[Any], Value]) -> Value:
        try:
            return check(getattr(self.attack, hook)(value, context))
        except (Exception, SystemExit) as error:
            raise AttackFailed(f"attack {self.name} failed in {hook}: {type(error).__name__}: {error}") from error
