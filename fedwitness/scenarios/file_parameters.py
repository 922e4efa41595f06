"""Makes the paths among a plug-in's parameters absolute. What has the wrong form is left for the schema to refuse."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import BadSetting, at
from ..plugins.files import split_file_reference
from ..plugins.parameters import Text, with_texts
from ..settings.groups import PlugIn
from .own_code import KINDS
from .schema import AttackEntry, Data

_SHAPES: dict[str, type[PlugIn]] = {"data": Data, "attacks": AttackEntry}


def with_anchored_files(values: Any, folders: Mapping[str, Path], key: str = "") -> Any:
    """Return a scenario's raw values, with its plug-ins' file parameters made absolute. It loads the plug-ins.

    `folders` says what the paths under each dotted key are relative to. The empty key is for all the others.
    """
    section = key.rstrip("0123456789").rstrip(".")
    if isinstance(values, list) and key in KINDS:
        return [with_anchored_files(item, folders, f"{key}.{n}") for n, item in enumerate(values)]
    if isinstance(values, dict) and any(inner.startswith(f"{key}.".lstrip(".")) for inner in KINDS):
        values = {n: with_anchored_files(item, folders, f"{key}.{n}".lstrip(".")) for n, item in values.items()}
    if section not in KINDS:
        return values
    try:
        entry = _SHAPES.get(section, PlugIn).check(values)
    except BadSetting:
        return values
    with at(key):
        parameters = with_texts(KINDS[section], entry, partial(_anchored, entry, folders, key))
    if parameters == entry.parameters:
        return values
    return (values if isinstance(values, dict) else {"name": values}) | parameters


def _anchored(entry: PlugIn, folders: Mapping[str, Path], key: str, text: Text) -> str:
    if not text.looks_like_path:
        return text.value
    folder = folders[max((k for k in folders if not k or f"{key}.{text.key}.".startswith(f"{k}.")), key=len)]
    reference = split_file_reference(entry.name)
    places = [folder, Path(reference[0]).parent] if reference else [folder]
    paths = [os.path.abspath(place / os.path.expanduser(text.value)) for place in places]
    if found := next(filter(os.path.exists, paths), None):
        return found
    if os.path.exists(text.value):  # The plug-in would open that one.
        problem = f"there is no {paths[0]}. The current folder has {text.value}, but this path is relative to {folder}."
        raise BadSetting(text.key, problem)
    return paths[0] if text.is_path else text.value
