"""Reads and writes YAML 1.2, with limits on size and depth."""

import datetime
import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ..errors import BadSetting

MAX_BYTES = 2**20
MAX_DEPTH = 32

_SCALARS = (type(None), bool, int, float, str, bytes, datetime.date, datetime.datetime)


def read_yaml(text: bytes | str) -> Any:
    """Parse a user's YAML. Raises `BadSetting`, with the line if it is known."""
    if len(text) > MAX_BYTES:
        raise BadSetting("", f"it is longer than {MAX_BYTES} bytes")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        with warnings.catch_warnings(action="ignore"):
            return yaml.load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise BadSetting("", f"line {mark.line + 1}: {problem:.200}.{hint}") from None
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError, RecursionError) as error:
        raise BadSetting("", f"it is not YAML in UTF-8: {' '.join(str(error).split()):.200}") from None


def read_yaml_file(path: Path) -> Any:
    """Read a user's YAML file as plain values. Raises `BadSetting`."""
    try:
        with path.open("rb") as file:
            return plain_copy(read_yaml(file.read(MAX_BYTES + 1)))
    except FileNotFoundError:
        raise BadSetting("", "there is no such file") from None
    except OSError as error:
        raise BadSetting("", f"cannot read it: {error.strerror}") from None


def write_yaml(value: Any) -> str:
    """Return `value` as block-style YAML, with its keys in their own order."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = MAX_BYTES
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


def plain_copy(value: Any) -> Any:
    """Copy `value` into types that YAML can write. A size budget stops aliases that expand without end."""
    budget = MAX_BYTES

    def copy(item: Any, key: str, depth: int) -> Any:
        nonlocal budget
        budget -= 4 + (len(item) if isinstance(item, str | bytes) else 0)
        if budget < 0 or depth > MAX_DEPTH:
            raise BadSetting("", f"written out, it exceeds {MAX_BYTES} bytes or {MAX_DEPTH} levels")
        if isinstance(item, Mapping):
            if not all(type(name) in _SCALARS for name in item):
                raise BadSetting(key, "a key must be a name")
            return {copy(k, key, depth): copy(v, f"{key}.{k}".lstrip("."), depth + 1) for k, v in item.items()}
        if isinstance(item, list | tuple | range):
            return [copy(v, f"{key}.{n}", depth + 1) for n, v in enumerate(item)]
        if isinstance(item, os.PathLike):
            return os.fspath(item)
        if type(item).__module__ == "numpy":
            return copy(item.tolist(), key, depth + 1)
        if type(item) not in _SCALARS:
            raise BadSetting(key, f"a scenario cannot hold a {type(item).__name__}. Name code as file.py:Object")
        return item

    return copy(value, "", 0)


def read_own_yaml(path: Path) -> Any:
    """Read a file that `write_yaml` made from checked values, with no limits: its defaults may take it past them."""
    return YAML(typ="safe", pure=True).load(path)
