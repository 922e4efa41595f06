"""Finds the auditor's copies of the files that a rule was given. A ledger may name a file, but never a place."""

import glob
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from fedwitness.chaincode import records

from ..plugins.digests import content_digest
from ..plugins.files import split_file_reference
from ..plugins.kind import Kind
from ..plugins.parameters import Text, named_files, with_texts
from ..plugins.rules import helper_digests
from ..settings.groups import PlugIn

_SUBFOLDERS = ("", "*/", "*/*/")


class NotSupplied(Exception):
    """A declared rule cannot be built from what the auditor gave."""


@dataclass(frozen=True)
class LocalRule:
    """A declared rule with the auditor's files. `unpinned` are the files it may read that have no digest."""

    entry: PlugIn
    unpinned: list[str]


def local_rule(kind: Kind, rule: records.Rule, given: PlugIn, rules_version: int) -> LocalRule:
    """Match a declared rule with `given`, the auditor's copy. A scenario's entry has its own files tried first."""
    helpers = helper_digests(given.name)
    if rules_version > 1:
        pinned = {name: digest for name, digest in rule.files_sha256.items() if name.endswith(".py")}
        if differing := sorted(pinned.items() ^ helpers.items()):
            name = differing[0][0]
            problem = "is not the one that the task declared" if name in helpers else "is not beside it"
            raise NotSupplied(f"the {kind.noun} {rule.name!r} imports {name}, which {problem}")
    reference = split_file_reference(given.name)
    folders = [*([Path(reference[0]).parent] if reference else []), Path.cwd()]
    known = list(named_files(kind, given).values())
    declared = PlugIn.check(rule.parameters | {"name": given.name})
    unpinned = list(helpers) if rules_version == 1 else []

    def copy_of(text: Text) -> str:
        path, digest = PurePath(text.value), rule.files_sha256.get(text.key)
        own = [file for file in known if file.name == path.name]
        if digest:
            copies = itertools.chain(own, _files_named(path.name, folders))
            found: Path | str | None = next((file for file in copies if content_digest(file) == digest), None)
        elif text.looks_like_path or os.path.isfile(text.value):
            unpinned.append(path.name)
            found = next(iter(own), None) or _unpinned_copy(text.value, folders)
        else:
            return text.value
        if not found:
            which = "no copy with the digest that the task declared" if digest else "no copy"
            raise NotSupplied(
                f"the {kind.noun} {rule.name!r} reads {path.name!r}, of which there is {which}, "
                "beside the rule or in the current folder"
            )
        return str(found)

    return LocalRule(PlugIn.check(with_texts(kind, declared, copy_of) | {"name": given.name}), unpinned)


def _files_named(name: str, folders: list[Path]) -> Iterator[Path]:
    """Yield the files of this name in the folders and in two levels of subfolders, the nearest first."""
    for subfolders in _SUBFOLDERS if name not in ("", "..") else ():
        for folder in folders:
            yield from (folder / found for found in sorted(glob.glob(subfolders + glob.escape(name), root_dir=folder)))


def _unpinned_copy(declared: str, folders: list[Path]) -> Path | str | None:
    """Find a file that has no declared digest. A path that leads out of the current folder is never followed."""
    path = PurePath(declared)
    if path.is_absolute() or ".." in path.parts or declared.startswith("~"):
        return next((folder / path.name for folder in folders if os.path.isfile(folder / path.name)), None)
    return declared if os.path.exists(declared) or not os.path.isfile(folders[0] / path) else folders[0] / path
