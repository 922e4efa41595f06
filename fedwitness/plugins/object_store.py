"""Keeps Python objects as files, so that a run's processes, a resumed run and an audit all load the same code.

A file is one line of JSON (the format, the Python version, the object's form), and then a pickle.
"""

import hashlib
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from ..errors import BadSetting
from ..runs.folder import RunFolder, replacing
from .files import guarded
from .object_names import DIGITS, KNOWN, OBJECT_NAME, PREFIX, object_names_in
from .object_pickler import CannotPickle, dumps, loads

FORMAT = 1
SUFFIX = ".object"
_PYTHON = "{}.{}".format(*sys.version_info)

# code: a class or function, or a module's members. The others are copied for each use: by a class, or by a function.
Form = Literal["code", "instance", "value"]


@dataclass
class StoredObject:
    """An object's file. Nothing is read until it is needed, and nothing is unpickled before its digest is checked."""

    path: Path

    @cached_property
    def sha256(self) -> str:
        return self._read()[2]

    @cached_property
    def content(self) -> Any:
        # An instance is unpickled only when it is used, as a model may start a library that does not survive a fork.
        label, form = self.path.stem.partition("@")[0], self._read()[0]["form"]
        if form == "instance":
            return type(label, (), {"__new__": lambda cls: self._load()})
        return (lambda: self._load()) if form == "value" else guarded(f"loading {label}", self._load)

    def _load(self) -> Any:
        header, pickled, sha256 = self._read()
        for module in header["imports"]:
            import_module(module)
        value, signature = loads(pickled, sha256)
        if signature:
            value.__signature__ = signature
        return value

    def _read(self) -> tuple[dict[str, Any], bytes, str]:
        try:
            with self.path.open("rb") as file:
                header, pickled = json.loads(file.readline(2**20)), file.read()
            is_whole = header["format"] == FORMAT and header.keys() >= {"python", "form", "imports"}
        except OSError as error:
            raise BadSetting("name", f"cannot read {self.path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError):
            is_whole = False
        if not is_whole or not self.path.stem.endswith((sha256 := _digest(header["form"], pickled))[:DIGITS]):
            raise BadSetting("name", f"{self.path} is damaged, or is of a later format than {FORMAT}")
        if header["python"] != _PYTHON:  # Another version's bytecode would crash the interpreter.
            raise BadSetting("name", f"{self.path} loads only in Python {header['python']!s:.10}, not in {_PYTHON}")
        return header, pickled, sha256


def store(value: Any, label: str, form: Form) -> str:
    """Pickle an object as it is now, and return the name under which this process can load it."""
    label = re.sub(r"\W", "", label, flags=re.ASCII)[:60] or "object"
    try:
        pickled, imports = dumps((value, _evaluated_signature(value) if form == "code" else None))
    except CannotPickle as error:
        advice = "Change that, or put it in a file and name it as file.py:Object."
        raise BadSetting("", f"{label} cannot be sent to the run's processes: {error}. {advice}") from None
    header = json.dumps({"format": FORMAT, "python": _PYTHON, "form": form, "imports": imports})
    path = Path(_scratch().name, f"{label}@{_digest(form, pickled)[:DIGITS]}{SUFFIX}")
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.writelines([header.encode(), b"\n", pickled])
    os.replace(draft.name, path)
    return open_object(path)


def open_object(path: Path) -> str:
    """Let this process load an object's file, and return its name. Call it only for a file that the user named."""
    if not OBJECT_NAME.fullmatch(name := PREFIX + path.stem):
        raise BadSetting("", f"{path} must keep the name that it has in the run's private/objects")
    KNOWN[name] = StoredObject(path.absolute())
    return name


def open_objects(folder: Path) -> None:
    """Do `open_object` for each object of a run or a sweep."""
    for path in _objects_folder(folder).glob(f"*{SUFFIX}"):
        with suppress(BadSetting):
            open_object(path)


def save_objects(values: Any, folder: Path) -> None:
    """Put the objects that a scenario's plain values name into the folder of a run or a sweep."""
    for source in {KNOWN[name].path for name in object_names_in(values)}:
        RunFolder(folder).private.mkdir(mode=0o700, exist_ok=True)
        _objects_folder(folder).mkdir(exist_ok=True)
        if (target := _objects_folder(folder) / source.name).exists() and target.samefile(source):
            continue
        with replacing(target) as draft:
            draft.unlink(missing_ok=True)
            try:
                os.link(source, draft)  # A data set or a model may be large.
            except OSError:
                shutil.copyfile(source, draft)


def _objects_folder(folder: Path) -> Path:
    """It is private, since an object may hold data, or whatever else the notebook's globals do."""
    return RunFolder(folder).private / "objects"


def _digest(form: str, pickled: bytes) -> str:
    digest = hashlib.sha256(f"{form}\n".encode())
    digest.update(pickled)
    return digest.hexdigest()


def _evaluated_signature(value: Any) -> inspect.Signature | None:
    """Evaluate annotations that are written as text, since the names in them exist only in the user's process."""
    with suppress(Exception):  # Checking the parameters will say what is wrong with them.
        signature = partial(inspect.signature, value)
        if any(isinstance(parameter.annotation, str) for parameter in signature().parameters.values()):
            return signature(eval_str=True)
    return None


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Where objects wait for their run folder. It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="fedwitness-objects-")
