"""An attack with its targets and its rounds: one entry of a scenario's `attacks`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from fedwitness.fl_nodes.data.samples import Samples
from fedwitness.fl_nodes.events import AttackActed, Emit
from fedwitness.fl_nodes.nodes.steps import Step, Watch, unwatched
from fedwitness.fl_nodes.parts import Parts, attributes_of
from fedwitness.fl_nodes.randomness import generator

from .base import Attack, Context, Links

Value = TypeVar("Value")


class AttackFailed(Exception):
    """An attack raised, or returned something that its hook does not allow."""


@dataclass(frozen=True)
class Campaign:
    """An attack with its targets and its rounds."""

    index: int
    name: str
    attack: Attack
    clients: tuple[str, ...]
    from_round: int
    to_round: int
    direction: Links
    seed: int
    extra: Mapping[str, Any]
    samples: Samples | None = None
    #: Its `attack_data` fires once, as round 0, on the samples that the client then commits to.
    before_commitment: bool = False
    watch: Watch = unwatched

    @cached_property
    def targets(self) -> frozenset[str]:
        return frozenset(self.clients)

    def is_active(self, round_id: int) -> bool:
        return self.from_round <= round_id <= self.to_round

    def fires_on_nodes(self, round_id: int) -> bool:
        return round_id == 0 if self.before_commitment else self.is_active(round_id)

    def reaches(self, client: str) -> bool:
        """Whether a hook that fires for each victim fires for this client."""
        return client in self.targets or bool(self.attack.reaches_all)

    def rng(self, round_id: int, node_id: str, purpose: str) -> np.random.Generator:
        return generator(self.seed, round_id, node_id, f"attack/{self.index}/{purpose}")

    def for_one_node(self) -> "Campaign":
        """Return a private copy, so that what an attack remembers does not depend on who shares a process."""
        clone = copy.copy(self)
        vars(clone).update(attack=copy.deepcopy(self.attack), extra=copy.deepcopy(self.extra))
        return clone

    @property
    def state_name(self) -> str:
        return f"attack.{self.index}.state"

    def parts(self, state: dict[Any, Any]) -> Parts:
        """Return all the places where its attack can keep something from round to round."""
        prefix, extra = f"attack.{self.index}", cast(dict[Any, Any], self.extra)
        return {f"{prefix}.attributes": attributes_of(self.attack), f"{prefix}.extra": extra, self.state_name: state}

    def context(self, round_id: int, node_id: str, purpose: str, state: dict[Any, Any], emit: Emit) -> Context:
        def note(action: str, about: str, detail: str | None = None) -> None:
            self.report_act(emit, round_id, str(about), str(action), detail=detail and str(detail))

        return Context(
            round_id, node_id, self.clients, self.rng(round_id, node_id, purpose), state, self.extra, note=note
        )

    def report_act(self, emit: Emit, round_id: int, node_id: str, action: str, detail: str | None = None) -> None:
        emit(AttackActed(attack=self.index, round_id=round_id, node_id=node_id, action=action, detail=detail))

    def call(self, hook: str, value: object, context: Context, check: Callable[[Any], Value]) -> Value:
        return self.guarded(hook, context, lambda: check(getattr(self.attack, hook)(value, context)))

    def guarded(self, hook: str, context: Context, job: Callable[[], Value]) -> Value:
        """Run a hook under the watch. Raises `AttackFailed`, or `Abandoned` if this call hung once before."""
        with self.watch(Step(f"{hook} of attack {self.name}", context.round_id, context.node_id, self.index, hook)):
            try:
                return job()
            except (Exception, SystemExit) as error:
                raise AttackFailed(f"attack {self.name} failed in {hook}: {type(error).__name__}: {error}") from error
