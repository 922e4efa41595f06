"""Edits a scenario's raw values. Whatever has the wrong form is left for the schema to refuse."""

import os
import re
from pathlib import Path
from typing import Any

from ..errors import BadSetting
from ..plugins.files import split_file_reference
from ..settings.section import as_switch
from .own_code import KINDS

_PATH = re.compile(
    r"data\.path(\.\d+)?|ledger\.(network|programs)|anchor\.keystore|model\.glove|start_from|flower\.app"
)
# The dotted keys that may name code.
CODE_KEY = re.compile(
    rf"(?P<kind>{'|'.join(map(re.escape, KINDS))})(\.\d+)?(?P<name>\.name)?|data\.(downloader|shaper)"
)


def anchored(value: Any, folder: Path, key: str = "") -> Any:
    """Return `value`, which stands at the dotted `key`, with its paths made absolute against `folder`."""

    def absolute(path: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(path))

    if isinstance(value, dict):
        return {name: anchored(item, folder, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list) and key.startswith("sweep."):
        return [anchored(option, folder, key.removeprefix("sweep.")) for option in value]
    if isinstance(value, list):
        return [anchored(item, folder, f"{key}.{n}") for n, item in enumerate(value)]
    if isinstance(value, str) and value and _PATH.fullmatch(key):
        return absolute(value)
    if isinstance(value, str) and CODE_KEY.fullmatch(key) and (reference := split_file_reference(value)):
        return absolute(reference[0]) + value.removeprefix(reference[0])
    return value


def overridden(values: Any, key: str, value: Any) -> Any:
    """Return a copy of `values` with `value` at the dotted `key`."""

    def change(holder: Any, parts: list[str]) -> Any:
        if not parts:
            return value
        first, *rest = parts
        if isinstance(holder, list) or (holder is None and first.isdecimal()):
            holder = holder or []
            if not (first.isdecimal() and int(first) < len(holder)):
                raise BadSetting(key, f"{first!r} is no place in a list of {len(holder)}. Places count from 0.")
            return [change(item, rest) if n == int(first) else item for n, item in enumerate(holder)]
        if isinstance(holder, str):
            holder = {"name": holder}
        if holder is not None and not isinstance(holder, dict):
            raise BadSetting(key, f"{holder!r:.60} has no key {first!r}")
        holder = holder or {}
        return holder | {first: change(holder.get(first), rest)}

    if key.startswith("secure_aggregation.") and isinstance(values, dict) and _switch(values) is not None:
        values = values | {"secure_aggregation": {}}  # One of its settings turns it on.
    return change(values, key.split("."))


def is_switched_off(key: str, choice: dict[str, Any]) -> bool:
    """Whether `key` is a setting of secure aggregation, in a sweep's run that is labelled as having none."""
    return key.startswith("secure_aggregation.") and _switch(choice) is False


def _switch(values: dict[str, Any]) -> bool | None:
    """Return `secure_aggregation` if it is written as on or off, and else None."""
    return as_switch(values.get("secure_aggregation"))
