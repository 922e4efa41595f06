"""Replays the server's `Strategy`, and says when a result that differs would prove nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from fedwitness.chaincode import records
from fedwitness.fl_nodes.algorithms.base import Algorithm
from fedwitness.fl_nodes.algorithms.optimizers import ServerOptimizer
from fedwitness.fl_nodes.algorithms.payloads import declared_payloads
from fedwitness.fl_nodes.defenses.base import Aggregator, Defense, RuleFailed, has_step
from fedwitness.fl_nodes.parts import is_immutable
from fedwitness.fl_nodes.strategy import Rules, Strategy

from ..plugins.kind import Kind
from ..plugins.rules import AGGREGATOR, ALGORITHM, DEFENSE, OPTIMIZER, SCHEDULE, SELECTOR
from .rounding import SensitivityProbe
from .rule_files import NotSupplied
from .supplied import Supplied
from .twins import Twins

Result = TypeVar("Result")

_NOT_REPLAYED = ("on_round_closed", "favoured_clients", "on_fetch_failed", "server_samples")


class CannotReplay(BaseException):
    """Says why a step stays unchecked. Not an Exception, so that it passes through a rule that is reading a file."""


class Replay:
    """A strategy that follows the history step by step, or else the reason why it cannot be built.

    `doubt` is a standing reason why a difference would prove nothing. A user's own rules have `twins`.
    """

    def __init__(
        self, strategy: Strategy | str, doubt: str | None = None, twins: Twins[Strategy] | None = None
    ) -> None:
        self._strategy = strategy
        self._doubt = doubt
        self._twins = twins
        self._has_missed_a_step = False

    def run(self, step: Callable[[Strategy], Result], fingerprint: Callable[[Result], object] = repr) -> Result:
        """Take the next step, or raise `CannotReplay`. Twins are compared by the `fingerprint` of their results."""
        if isinstance(self._strategy, str):
            raise CannotReplay(self._strategy)
        try:
            result = step(self._strategy)
        except RuleFailed as error:
            raise CannotReplay(str(error)) from None
        if self._twins:
            self._twins.follow(lambda twin: fingerprint(step(twin)))
        return result

    def miss(self) -> None:
        """Note a step that stayed unchecked or was proved wrong. The rules' state may now differ from the server's."""
        self._has_missed_a_step = True

    def require_certain(self, fingerprint: object, has_near_tie: bool = False) -> None:
        """Raise `CannotReplay` unless an honest server must have got the last step's result, but for rounding."""
        assert isinstance(self._strategy, Strategy)
        if self._doubt:
            raise CannotReplay(self._doubt)
        if has_near_tie:
            raise CannotReplay("it differs, but a rule's choice was so close that another CPU might make it otherwise")
        if self._has_missed_a_step and (self._twins or self._strategy.has_state):
            raise CannotReplay(
                "it differs, but a rule remembers earlier rounds, and one of them was wrong or unchecked"
            )
        if self._twins and not self._twins.all_give(fingerprint):
            self._strategy = "a rule does not give the same result twice; it must draw on context.rng alone"
            raise CannotReplay(self._strategy)


class Replays:
    """A task's replays. They are apart, so that a rule which is not supplied stops only the checks that need it."""

    def __init__(self, task: records.Task, supplied: Supplied) -> None:
        self._task = task
        self._supplied = supplied
        #: Under a server optimiser, once `aggregation` is built: how far it may amplify rounding.
        self.probe: SensitivityProbe | None = None

    @cached_property
    def aggregation(self) -> Replay:
        """Replays the algorithm, the defences, the aggregator and the server's optimiser."""
        task = self._task
        declared = [(AGGREGATOR, task.aggregator), *((DEFENSE, rule) for rule in task.defenses)]
        declared += [
            (kind, rule) for kind, rule in ((ALGORITHM, task.algorithm), (OPTIMIZER, task.server_optimizer)) if rule
        ]
        try:
            rules = self.aggregation_rules()
            if task.server_optimizer:
                self.probe = SensitivityProbe(lambda: self._build(OPTIMIZER, task.server_optimizer, ServerOptimizer))
                rules = replace(rules, optimizer=self.probe)
        except NotSupplied as error:
            return Replay(str(error))
        return self._replay(rules, self.aggregation_rules, declared, self._doubt_of_observers(rules))

    @cached_property
    def selection(self) -> Replay:
        """Replays the selector, or the defence that draws the cohort in its place."""
        task = self._task
        if self._is_drawn_by_own_defense():
            return self.aggregation  # Its draw may rest on what it has seen of the updates.

        def rules() -> Rules:
            defenses = [
                self._build(DEFENSE, r, Defense) if r.name in DEFENSE.built_in else Defense() for r in task.defenses
            ]
            return Rules(defenses=defenses, selector=self._build(SELECTOR, task.cohort_rule))

        try:
            return self._replay(rules(), rules, [(SELECTOR, task.cohort_rule)], None)
        except NotSupplied as error:
            return Replay(str(error))

    @cached_property
    def schedule(self) -> Replay:
        """Replays the schedule of the learning rate."""
        task = self._task
        try:
            rules = Rules(defenses=[Defense() for _ in task.defenses])
            return Replay(Strategy(task, replace(rules, schedule=self._build(SCHEDULE, task.schedule))))
        except NotSupplied as error:
            return Replay(str(error))

    def _is_drawn_by_own_defense(self) -> bool:
        """A defence that is supplied shows that itself. Of one that is not, the task's word is taken."""
        task = self._task
        for n, rule in enumerate(task.defenses if task.cohort_rule.name == "uniform" else ()):
            try:
                if rule.name not in DEFENSE.built_in and has_step(self._build(DEFENSE, rule, Defense), "draw_cohort"):
                    return True
            except NotSupplied:
                if n == task.cohort_rule.drawn_by:
                    return True
        return False

    def _replay(
        self, rules: Rules, build: Callable[[], Rules], declared: list[tuple[Kind, records.Rule]], doubt: str | None
    ) -> Replay:
        task, own = self._task, [(kind, rule) for kind, rule in declared if rule.name not in kind.built_in]
        unpinned = next(filter(None, (self._supplied.doubt(kind, rule, task) for kind, rule in own)), None)
        return Replay(Strategy(task, rules), unpinned or doubt, Twins(lambda: Strategy(task, build())) if own else None)

    def aggregation_rules(self) -> Rules:
        """Build the rules that make a round's model anew, or raise `NotSupplied`."""
        task = self._task
        aggregator = self._build(AGGREGATOR, task.aggregator, Aggregator)
        rules = Rules(aggregator, [self._build(DEFENSE, rule, Defense) for rule in task.defenses])
        if task.algorithm:
            rules = replace(rules, algorithm=self._build(ALGORITHM, task.algorithm, Algorithm))
            try:
                declared_payloads(rules.algorithm, task.model.tensors)  # As the server did, since it may learn there.
            except Exception as error:
                raise NotSupplied(f"the algorithm cannot declare its payloads for this model ({error})") from None
        if task.server_optimizer:
            rules = replace(rules, optimizer=self._build(OPTIMIZER, task.server_optimizer, ServerOptimizer))
        if any(defense.needs_secret for defense in rules.defenses):
            rules = replace(rules, secret=self._supplied.secret_of(task))
        return rules

    def _doubt_of_observers(self, rules: Rules) -> str | None:
        """Doubt a rule that can set attributes in a step that no audit replays, and use them in the others."""
        task = self._task
        for rule, built in zip((*task.defenses, task.aggregator), (*rules.defenses, rules.aggregator), strict=True):
            if any(has_step(built, step) for step in _NOT_REPLAYED) and not is_immutable(built):
                return f"it differs, but {rule.name!r} may keep in its attributes what only the server has seen"
        return None

    def _build(self, kind: Kind, rule: records.Rule | None, base: type = object) -> Any:
        assert rule
        return self._supplied.build(kind, rule, self._task, base)
