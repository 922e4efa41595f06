"""From a file, a bundled name or a mapping, with overrides, to a checked scenario."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BadSetting, InputError, suggestion
from ..run_folder import PathLike
from ..settings.yaml_text import plain_copy, read_yaml, read_yaml_file
from .plugins import split_file_reference
from .resolving import resolve
from .schema import Scenario

BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("bundled").glob("*.yaml"))}

_PATHS = (("data", "path"), ("ledger", "network"), ("ledger", "programs"), ("anchor", "keystore"))

Source = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Origin:
    """Where a scenario came from, so that a problem can be laid at the right door."""

    label: str
    overridden: tuple[str, ...]

    def blame(self, error: BadSetting) -> InputError:
        is_override = any(f"{error.key}.".startswith(f"{key}.") for key in self.overridden)
        return InputError(f"{self.label}{' (with --set)' if is_override else ''}: {error}")


def load_scenario(source: Source, overrides: Mapping[str, Any] | None = None) -> tuple[Scenario, Origin]:
    """Paths in a file are relative to that file. All others are relative to the current folder."""
    overrides = overrides or {}
    origin = Origin("scenario" if isinstance(source, Mapping) else os.fspath(source), tuple(overrides))
    try:
        values = plain_copy(source) if isinstance(source, Mapping) else _read(origin.label)
        for key, value in overrides.items():
            values = _override(values, key.split("."), plain_copy(value), key)
        _anchor_paths(values, Path.cwd())
        return resolve(values), origin
    except BadSetting as error:
        raise origin.blame(error) from error.__cause__


def parse_overrides(texts: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs, each value read as YAML. They apply in order."""
    overrides: dict[str, Any] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value):
            raise InputError(f"--set {text}: write KEY=VALUE, such as clients.count=10")
        overrides.pop(key, None)
        try:
            overrides[key] = read_yaml(value)
        except BadSetting as error:
            raise InputError(f"--set {key}: {error}") from None
    return overrides


def _read(name: str) -> Any:
    path = Path(name).expanduser()
    # A folder may well bear a scenario's name: `run drop --out drop`.
    if name in BUNDLED and not path.is_file():
        path = BUNDLED[name]
    if not path.exists() and not path.suffix:
        raise BadSetting("", f"no file or bundled scenario has this name. {suggestion(name, BUNDLED)}")
    if path.is_dir():
        raise BadSetting("", "this is a folder. Name a scenario file; a run's own is scenario.yaml")
    values = read_yaml_file(path)
    if values is None:
        raise BadSetting("", "it holds no key. To run the defaults, write {}")
    _anchor_paths(values, path.absolute().parent)
    return values


def _override(holder: Any, parts: list[str], value: Any, key: str) -> Any:
    if not parts:
        return value
    first, *rest = parts
    if isinstance(holder, list):
        if not (first.isdecimal() and int(first) < len(holder)):
            raise BadSetting(key, f"{first!r} is no place in a list of {len(holder)}. Places count from 0.")
        holder[int(first)] = _override(holder[int(first)], rest, value, key)
        return holder
    if isinstance(holder, str):
        holder = {"name": holder}
    if holder is not None and not isinstance(holder, dict):
        raise BadSetting(key, f"{holder!r:.60} has no key {first!r}")
    holder = holder or {}
    return holder | {first: _override(holder.get(first), rest, value, key)}


def _anchor_paths(values: Any, folder: Path) -> None:
    """Make the paths absolute, in place. Whatever has the wrong form is left for the schema to refuse."""

    def absolute(path: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(path))

    def anchored(entry: Any) -> Any:
        if isinstance(entry, dict) and "name" in entry:
            return entry | {"name": anchored(entry["name"])}
        if isinstance(entry, str) and (reference := split_file_reference(entry)):
            return f"{absolute(reference[0])}:{reference[1]}"
        return entry

    if not isinstance(values, dict):
        return
    for section, key in _PATHS:
        if isinstance(keys := values.get(section), dict) and isinstance(keys.get(key), str) and keys[key]:
            keys[key] = absolute(keys[key])
    if "model" in values:
        values["model"] = anchored(values["model"])
    if isinstance(values.get("attacks"), list):
        values["attacks"] = [anchored(entry) for entry in values["attacks"]]
