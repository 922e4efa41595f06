"""Loads users' own Python files, and gives a plug-in's public name and digest."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import BadSetting, suggestion
from ..extras import install_hint
from .imports import Folder, plain_names
from .object_names import OBJECT_NAME, known_object


def split_file_reference(name: str) -> tuple[str, str] | None:
    """Split `file.py:Object` into the file and the object, which a bare `file.py` leaves empty. Else None."""
    if name.endswith(".py"):
        return name, ""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") else None


def public_name(name: str) -> str:
    """Return a plug-in's name for the ledger and for tables: without the user's folders or an object's digest."""
    if OBJECT_NAME.fullmatch(name):
        return name.partition("@")[0]
    return Path(name).name if split_file_reference(name) else name


def source_digest(name: str) -> str | None:
    """Return the digest of a plug-in's file or stored object. One that is built in or installed has none."""
    if OBJECT_NAME.fullmatch(name):
        return known_object(name).sha256
    reference = split_file_reference(name)
    return hashlib.sha256(_source(Path(reference[0]))).hexdigest() if reference else None


def load_file(path: Path) -> dict[str, Any]:
    """Import a user's file, and return its globals."""
    _source(path)  # For its plain error.
    file = Path(os.path.abspath(path))
    module: ModuleType = guarded(f"loading {path}", partial(Folder.up_to_date(file.parent).load, file))
    # What a plug-in remembered in a run of the first release is pickled under this name.
    sys.modules[f"fedwitness_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"] = module
    return vars(module)


def load_object(path: Path, attribute: str) -> Any:
    """Import a user's file, and return one of its classes or functions."""
    public = {name: value for name, value in load_file(path).items() if callable(value) and not name.startswith("__")}
    if not attribute:
        raise BadSetting("name", f"say which class or function of {path} is meant: write {path.name}:Object")
    if attribute not in public:
        raise BadSetting("name", f"{path} has no class or function {attribute!r}. {suggestion(attribute, public)}")
    return public[attribute]


def _source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadSetting("name", f"cannot read {path}: {error.strerror}") from None


def guarded(doing: str, users_code: Callable[[], Any]) -> Any:
    """Call a user's code, and turn whatever it raises into a `BadSetting`. What it prints goes to standard error."""
    try:
        with redirect_stdout(sys.stderr):
            return users_code()
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {plain_names(str(error))}{install_hint(error)}"
        raise BadSetting("", f"{doing} failed: {problem}") from error
