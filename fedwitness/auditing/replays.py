"""Builds a task's rules again. A name on the ledger runs only if it is built in or the auditor supplied it."""

import copy
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.defenses.base import Aggregator, Defense
from fedwitness.fl_nodes.defenses.pipeline import Pipeline, RuleFailed
from fedwitness.fl_nodes.selection import Selection

from ..errors import BadSetting, InputError
from ..plugins.files import public_name, source_digest
from ..plugins.kind import Kind
from ..plugins.rules import AGGREGATOR, DEFENSE, SELECTOR
from ..run_folder import PathLike
from ..settings.groups import PlugIn
from .twins import Twins


class NotSupplied(Exception):
    pass


@dataclass(frozen=True)
class Supplied:
    """`rules` are by their name on the ledger and their file's digest."""

    rules: dict[tuple[str, str | None], str]
    secret: str | None

    @classmethod
    def read(cls, rules: Sequence[str], secret: PathLike | None) -> "Supplied":
        try:
            names = [os.path.abspath(name) if source_digest(name) else name for name in map(os.fspath, rules)]
            text = None if secret is None else Path(secret).read_text("ascii").strip()
            return cls({(public_name(name), source_digest(name)): name for name in names}, text)
        except BadSetting as error:
            raise InputError(f"--rule: {error.problem}") from None
        except (OSError, UnicodeError):
            raise InputError(f"cannot read {secret}. Name a copy of the run's private/noise.secret.") from None

    def build(self, kind: Kind, rule: records.Rule, base: type = object) -> Any:
        name = rule.name if rule.name in kind.built_in else self.rules.get((rule.name, rule.source_sha256))
        if name is None:
            is_other = rule.name in {given for given, _ in self.rules}
            fix = (
                "the file that you gave is not the one that the task declared" if is_other else "supply it with --rule"
            )
            raise NotSupplied(f"the {kind.noun} {rule.name!r} is not built in; {fix}")
        try:
            return kind.build(PlugIn.check(rule.parameters | {"name": name}), base)
        except BadSetting as error:
            raise NotSupplied(f"the {kind.noun} {rule.name!r} cannot be built as declared ({error})") from None

    def pipeline(self, task: records.Task) -> Pipeline:
        aggregator = self.build(AGGREGATOR, task.aggregator, Aggregator)
        defenses = [self.build(DEFENSE, rule, Defense) for rule in task.defenses]
        if not any(defense.needs_secret for defense in defenses):
            return Pipeline(task, aggregator, defenses, None)
        if self.secret is None:
            raise NotSupplied("its noise comes from the server's secret; supply that with --secret")
        if hashlib.sha256(self.secret.encode()).hexdigest() != task.secret_sha256:
            raise NotSupplied("the secret that you gave is not the one that the task declared")
        return Pipeline(task, aggregator, defenses, self.secret)


class CohortReplay:
    def __init__(self, task: records.Task, supplied: Supplied) -> None:
        def build() -> Selection:
            upsample = next(
                (supplied.build(DEFENSE, rule, Defense) for rule in task.defenses if rule.name == "upsample"), None
            )
            return Selection(task, supplied.build(SELECTOR, task.cohort_rule), upsample)

        self._twins = None if task.cohort_rule.name in SELECTOR.built_in else Twins(build)
        self._selection: Selection | str
        try:
            self._selection = build()
        except NotSupplied as error:
            self._selection = str(error)

    def draw(self, roster: Roster, record: records.GlobalModel, included: list[records.LocalModel]) -> list[str] | str:
        """The rightful cohort, or why it cannot be had."""
        if isinstance(self._selection, str):
            return self._selection
        upsample = self._selection.upsample
        favoured = [client for client in dict.fromkeys(record.favoured) if client in roster.clients]
        step = partial(
            Selection.draw,
            roster=copy.deepcopy(roster) if self._twins else roster,
            round_id=record.round_id,
            included=included,
            favoured=favoured[: upsample.count if upsample else 0],
        )
        try:
            drawn = step(self._selection)
        except RuleFailed as error:
            return str(error)
        if self._twins:
            self._twins.follow(step)
            if drawn != record.cohort and not self._twins.all_give(drawn):
                self._selection = "the selector does not give the same cohort twice"
                return self._selection
        return drawn
