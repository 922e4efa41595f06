"""Builds a task's rules again. A name on the ledger runs only if it is built in or the auditor supplied it."""

import copy
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records
from fedwitness.chaincode.roster import Roster
from fedwitness.fl_nodes.defenses.base import Aggregator, Defense
from fedwitness.fl_nodes.defenses.pipeline import Pipeline, RuleFailed
from fedwitness.fl_nodes.selection.cohorts import Selection

from ..errors import BadSetting, InputError
from ..plugins.files import public_name, source_digest, split_file_reference
from ..plugins.kind import Kind
from ..plugins.rules import AGGREGATOR, DEFENSE, SELECTOR
from ..runs.folder import PathLike
from ..settings.groups import PlugIn
from .rule_files import LocalRule, NotSupplied, local_rule
from .twins import Twins


@dataclass(frozen=True)
class Supplied:
    """`rules` are by their name on the ledger and their file's digest."""

    rules: dict[tuple[str, str | None], list[PlugIn]]
    secret: str | None
    _found: dict[str, LocalRule] = field(default_factory=dict)

    @classmethod
    def read(cls, rules: Sequence[str | PlugIn], secret: PathLike | None) -> "Supplied":
        """A rule that is given as a scenario's entry brings its files, wherever they lie."""
        try:
            by_name: dict[tuple[str, str | None], list[PlugIn]] = {}
            for rule in rules:
                entry = rule if isinstance(rule, PlugIn) else PlugIn.check(os.fspath(rule))
                if (digest := source_digest(entry.name)) and split_file_reference(entry.name):
                    entry = entry.model_copy(update={"name": os.path.abspath(entry.name)})
                by_name.setdefault((public_name(entry.name), digest), []).append(entry)
            return cls(by_name, None if secret is None else Path(secret).read_text("ascii").strip())
        except BadSetting as error:
            raise InputError(f"--rule: {error.problem}") from None
        except (OSError, UnicodeError):
            raise InputError(f"cannot read {secret}. Name a copy of the run's private/noise.secret.") from None

    def build(self, kind: Kind, rule: records.Rule, task: records.Task, base: type = object) -> Any:
        try:
            return kind.build(self._local(kind, rule, task).entry, base)
        except BadSetting as error:
            raise NotSupplied(f"the {kind.noun} {rule.name!r} cannot be built as declared ({error})") from None

    def doubt(self, kind: Kind, rules: Sequence[records.Rule], task: records.Task) -> str | None:
        """Why a result of these rules that differs would prove nothing, if it would not. Build them first."""
        for rule in rules:
            if files := self._local(kind, rule, task).unpinned:
                return f"it differs, but {rule.name!r} may read {files[0]!r}, whose digest the task does not declare"
        return None

    def _local(self, kind: Kind, rule: records.Rule, task: records.Task) -> LocalRule:
        if rule.name in kind.built_in:
            return LocalRule(PlugIn.check(rule.parameters | {"name": rule.name}), [])
        if (key := f"{kind.noun} {task.rules_version} {rule!r}") in self._found:
            return self._found[key]
        is_other = rule.name in {given for given, _ in self.rules}
        if rule.name.startswith("object:"):
            other = "the object that you gave, or a global that it reads, is not as the task declared"
            fix = "supply it with rules=[...] in Python, or with --rule and its file in private/objects"
        else:
            other, fix = "the file that you gave is not the one that the task declared", "supply it with --rule"
        problem = NotSupplied(f"the {kind.noun} {rule.name!r} is not built in; {other if is_other else fix}")
        for given in self.rules.get((rule.name, rule.source_sha256), []):
            try:
                return self._found.setdefault(key, local_rule(kind, rule, given, task.rules_version))
            except NotSupplied as error:
                problem = error
        raise problem

    def pipeline(self, task: records.Task) -> Pipeline:
        aggregator = self.build(AGGREGATOR, task.aggregator, task, Aggregator)
        defenses = [self.build(DEFENSE, rule, task, Defense) for rule in task.defenses]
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
                (supplied.build(DEFENSE, rule, task, Defense) for rule in task.defenses if rule.name == "upsample"),
                None,
            )
            return Selection(task, supplied.build(SELECTOR, task.cohort_rule, task), upsample)

        self._twins = None if task.cohort_rule.name in SELECTOR.built_in else Twins(build)
        self._selection: Selection | str
        try:
            self._selection = build()
            self._doubt = supplied.doubt(SELECTOR, [task.cohort_rule], task)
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
            self._selection = str(error)  # What it remembers is now out of step with the server's.
            return self._selection
        if self._doubt:
            return drawn if drawn == record.cohort else self._doubt
        if self._twins:
            self._twins.follow(step)
            if drawn != record.cohort and not self._twins.all_give(drawn):
                self._selection = "the selector does not give the same cohort twice"
                return self._selection
        return drawn
