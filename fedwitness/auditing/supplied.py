"""Builds a task's rules. A name on the ledger runs only if it is built in, or if the auditor supplied it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedwitness.chaincode import records

from ..errors import BadSetting, InputError
from ..plugins.files import public_name, source_digest, split_file_reference
from ..plugins.kind import Kind
from ..runs.folder import PathLike
from ..settings.groups import PlugIn
from .rule_files import LocalRule, NotSupplied, local_rule


@dataclass(frozen=True)
class Supplied:
    """What the auditor gave: `rules`, by their name on the ledger and their file's digest, and the server's secret."""

    rules: dict[tuple[str, str | None], list[PlugIn]]
    secret: str | None
    _found: dict[str, LocalRule] = field(default_factory=dict)

    @classmethod
    def read(cls, rules: Sequence[str | PlugIn], secret: PathLike | None) -> "Supplied":
        """Read the auditor's arguments. A rule that is given as a scenario's entry brings its files with it."""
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
        """Build a new instance of a declared rule, or raise `NotSupplied`."""
        try:
            return kind.build(self._local(kind, rule, task).entry, base)
        except BadSetting as error:
            raise NotSupplied(f"the {kind.noun} {rule.name!r} cannot be built as declared ({error})") from None

    def with_files(self, kind: Kind, rule: records.Rule, task: records.Task) -> LocalRule:
        """Match declared code with the auditor's files, also if it is built in, as a model that reads a file is."""
        if rule.name in kind.built_in:
            return local_rule(kind, rule, PlugIn(name=rule.name), task.rules_version)
        return self._local(kind, rule, task)

    def doubt(self, kind: Kind, rule: records.Rule, task: records.Task) -> str | None:
        """Return why a result that differs would prove nothing, if the rule may read a file that is not pinned."""
        if files := self._local(kind, rule, task).unpinned:
            return f"it differs, but {rule.name!r} may read {files[0]!r}, whose digest the task does not declare"
        return None

    def secret_of(self, task: records.Task) -> str:
        """Return the secret that the task declared, or raise `NotSupplied`."""
        if self.secret is None:
            raise NotSupplied("its noise comes from the server's secret; supply that with --secret")
        if hashlib.sha256(self.secret.encode()).hexdigest() != task.secret_sha256:
            raise NotSupplied("the secret that you gave is not the one that the task declared")
        return self.secret

    def _local(self, kind: Kind, rule: records.Rule, task: records.Task) -> LocalRule:
        if rule.name in kind.built_in:
            return LocalRule(PlugIn.check(rule.parameters | {"name": rule.name}), [])
        if (key := f"{kind.noun} {task.rules_version} {rule!r}") in self._found:
            return self._found[key]
        option = "--model" if kind.noun == "model" else "--rule"
        is_other = rule.name in {given for given, _ in self.rules}
        if rule.name.startswith("object:"):
            other = "the object that you gave, or a global that it reads, is not as the task declared"
            fix = "supply it with rules=[...] in Python, or with --rule and its file in private/objects"
        else:
            other, fix = "the file that you gave is not the one that the task declared", f"supply it with {option}"
        problem = NotSupplied(f"the {kind.noun} {rule.name!r} is not built in; {other if is_other else fix}")
        for given in self.rules.get((rule.name, rule.source_sha256), []):
            try:
                return self._found.setdefault(key, local_rule(kind, rule, given, task.rules_version))
            except NotSupplied as error:
                problem = error
        raise problem
