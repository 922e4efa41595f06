"""Decides which of a plug-in's parameters name files."""

import enum
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ..settings.groups import PlugIn
from .kind import Factory, Kind

_PATH_NAME = re.compile(r"(.*_)?(path|file|filename|dir|directory|folder|root)s?", re.IGNORECASE)
_PATH_TEXT = re.compile(r".*\w.*/.*|.*/.*\w.*|.*\.\w*[A-Za-z]\w*")


@dataclass(frozen=True)
class Text:
    """A text in a parameter's value, at its dotted `key`.

    `is_path` says that its annotation makes it a path. Otherwise it is one if it `looks_like_path` and exists.
    """

    key: str
    value: str
    is_path: bool
    looks_like_path: bool

    @property
    def file(self) -> Path | None:
        """The file or folder that it names, if any. A file that is yet to be written counts."""
        is_named = self.is_path or (self.looks_like_path and (os.path.isabs(self.value) or os.path.exists(self.value)))
        return Path(os.path.abspath(self.value)) if is_named else None


def with_texts(kind: Kind, entry: PlugIn, change: Callable[[Text], str]) -> dict[str, Any]:
    """Return the entry's parameters, with each text that could name a file, or default, passed through `change`."""
    factory, changed = kind.find(entry.name), entry.parameters
    for name, parameter in kind.parameters(factory).items():
        value = changed.get(name, parameter.default)
        if name not in type(entry).model_fields and isinstance(value, str | PurePath | list | tuple | dict):
            types = list(_leaves(_annotation(factory, parameter)))
            new = _changed(value, name, types, entry.name in kind.built_in, change)
            if new != value:
                changed[name] = new
    return changed


def named_files(kind: Kind, entry: PlugIn) -> dict[str, Path]:
    """Return the files and folders that the parameters name, by dotted key."""
    files = {}

    def note(text: Text) -> str:
        if text.file:
            files[text.key] = text.file
        return text.value

    with_texts(kind, entry, note)
    return files


def _changed(value: Any, key: str, types: list[Any], is_built_in: bool, change: Callable[[Text], str]) -> Any:
    if isinstance(value, dict):
        return {name: _changed(item, f"{key}.{name}", types, is_built_in, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_changed(item, f"{key}.{n}", types, is_built_in, change) for n, item in enumerate(value)]
        return value if items == list(value) else [str(item) if isinstance(item, PurePath) else item for item in items]
    if not isinstance(value, str | PurePath) or not value or value in types or "\0" in str(value):
        return value
    text = str(value)
    takes_path = any(isinstance(one, type) and issubclass(one, os.PathLike) for one in types)
    is_path = isinstance(value, PurePath) or (takes_path and str not in types)
    if is_built_in:  # Its texts are words, or are relative to its data.
        looks_like_path = os.path.isabs(text) and os.path.isfile(text)
    else:
        has_path_name = any(map(_PATH_NAME.fullmatch, key.split(".")))
        looks_like_path = takes_path or has_path_name or bool(_PATH_TEXT.fullmatch(text))
    new = change(Text(key, text, is_path, is_path or looks_like_path))
    return value if new == text else new


def _annotation(factory: Factory, parameter: inspect.Parameter) -> Any:
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    with suppress(Exception):  # Checking the parameters will say what is wrong with it.
        module = sys.modules.get(factory.__module__)  # A stored object's own module need not be imported.
        return get_type_hints(holder, vars(module) if module else {})["it"]
    return Any


def _leaves(annotation: Any) -> Iterator[Any]:
    """Yield the types that a value may hold, and the fixed words that it may be."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is os.PathLike:
        yield origin
    elif isinstance(annotation, enum.EnumMeta):
        yield from (member.value for member in annotation)  # type: ignore[var-annotated]
    elif arguments:
        for argument in arguments[1:] if origin in (dict, Mapping) else arguments:
            yield from _leaves(argument)
    else:
        yield annotation
