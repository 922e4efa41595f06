"""Turns the Python objects in a scenario, such as a notebook's classes, into the names of plug-ins."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from fedwitness.attacks.functions import FUNCTIONS
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.data.source import DataSource

from ..errors import BadSetting, at
from ..plugins.experiments import ATTACK, DATA, MODEL
from ..plugins.kind import Kind
from ..plugins.object_pickler import dumps
from ..plugins.object_store import store
from .overrides import CODE_KEY
from .own_code import KINDS
from .schema import AttackEntry, Data

_SCALARS = (type(None), bool, int, float, str)
_NO_OBJECTS = (*_SCALARS, os.PathLike, Mapping, list, tuple, range)


def with_named_objects(value: Any, key: str = "") -> Any:
    """Return `value`, which stands at the dotted `key`, with each plug-in object stored and replaced by its entry."""
    place = CODE_KEY.fullmatch(key)
    if isinstance(value, list | tuple) and key.startswith("sweep."):
        return [with_named_objects(option, key.removeprefix("sweep.")) for option in value]
    if isinstance(value, list | tuple) and key in KINDS:
        return [with_named_objects(item, f"{key}.{n}") for n, item in enumerate(value)]
    if isinstance(value, Mapping) and (place or key == "sweep" or _holds_plug_ins(key)):
        # A dataclass instance under `name` brings its parameters.
        entry = with_named_objects(value["name"], key) if place and _is_object(value.get("name")) else None
        named = {} if entry is None else entry if isinstance(entry, dict) else {"name": entry}
        rest = {name: item for name, item in value.items() if not (named and name == "name")}
        return named | {name: with_named_objects(item, f"{key}.{name}".lstrip(".")) for name, item in rest.items()}
    if place and _is_object(value):
        with at(key):
            return entry_for(value, KINDS.get(place["kind"], DATA), with_parameters=not place["name"])
    return value


def entry_for(value: Any, kind: Kind | None = None, *, with_parameters: bool = True) -> str | dict[str, Any]:
    """Store an object, and return its name. For a dataclass instance, return its class's name with its parameters."""
    for one in [kind] if kind else KINDS.values():
        if built_in := next((name for name, factory in one.built_in.items() if factory is value), None):
            return built_in
    label = _label(value)
    if isinstance(value, ModuleType):
        if not (kind and kind.from_module):
            raise BadSetting("", f"{label} is a module. Give its class or function.")
        return store(
            {name: getattr(value, name) for name in (*FUNCTIONS, "get_class") if name in vars(value)}, label, "code"
        )
    is_function = inspect.isroutine(value) or isinstance(value, partial)
    if kind is ATTACK and is_function:
        if label not in FUNCTIONS:
            raise BadSetting("", f"a function is an attack by its name, which must be one of {', '.join(FUNCTIONS)}")
        return store({label: value}, label, "code")
    if isinstance(value, type) or (is_function and (kind is MODEL or kind is DATA)):
        return store(value, label, "code")
    if kind is DATA and not isinstance(value, DataSource):
        if not isinstance(value, DataSet):
            raise BadSetting("", f"give a fedwitness.DataSet, or a function that returns one, not a {label}")
        return store(value, label, "value")
    if with_parameters and kind is not MODEL and (parameters := _parameters_of(value, kind)) is not None:
        return {"name": entry_for(type(value), kind), **parameters}
    return store(value, label, "instance")


def _holds_plug_ins(key: str) -> bool:
    return any(inner.startswith(f"{key}.".lstrip(".")) for inner in KINDS)


def _is_object(value: Any) -> bool:
    return not isinstance(value, _NO_OBJECTS)


def _label(value: Any) -> str:
    value = value.func if isinstance(value, partial) else value
    is_named = isinstance(value, type | ModuleType) or inspect.isroutine(value)
    return str((value if is_named else type(value)).__name__).rpartition(".")[2]


def _parameters_of(value: Any, kind: Kind | None) -> dict[str, Any] | None:
    """Return a dataclass instance's fields, if a scenario can hold them and they give this very instance again."""
    if not dataclasses.is_dataclass(value):
        return None
    taken = AttackEntry.model_fields if kind is ATTACK else Data.model_fields if kind is DATA else ["name"]
    with suppress(Exception):  # The instance is then stored whole.
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        items = (item for field in fields.values() for item in (field if type(field) is list else [field]))
        is_plain = all(
            type(item) in _SCALARS or isinstance(item, os.PathLike) for item in items
        ) and fields.keys().isdisjoint(taken)
        if is_plain and dumps(type(value)(**fields))[0] == dumps(value)[0]:  # type: ignore[misc]
            return fields
    return None
