"""Loads a file, a bundled scenario, a Flower app or a mapping, applies the overrides, and expands a sweep."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import BadSetting, InputError, suggestion
from ..flower import project
from ..plugins.object_store import open_objects
from ..runs.folder import PathLike, RunFolder
from ..settings.yaml_text import plain_copy, read_yaml, read_yaml_file
from . import fado
from .file_parameters import with_anchored_files
from .flower import AppReader
from .objects import with_named_objects
from .overrides import anchored, is_switched_off, overridden
from .resolving import resolve
from .rule_checks import check_new_task
from .schema import Scenario

BUNDLED = {path.stem: path for path in sorted(Path(__file__).with_name("bundled").glob("*.yaml"))}
MAX_RUNS = 10_000

Source = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Origin:
    """Where a scenario came from, so that an error can name its file or option."""

    label: str
    overridden: tuple[str, ...]

    def blame(self, error: BadSetting, choice: Mapping[str, Any] | None = None) -> InputError:
        is_override = any(f"{error.key}.".startswith(f"{key}.") for key in self.overridden)
        run = f" (in the run with {dict(choice)!r:.300})" if choice else ""
        return InputError(f"{self.label}{' (with --set)' if is_override else ''}: {error}{run}")


@dataclass(frozen=True)
class Plan:
    """The runs to make, each with its choice from each of `axes`. With no axes there is one run, and no sweep.

    `notes` say how a FADO config or a Flower app was read.
    """

    origin: Origin
    axes: dict[str, list[Any]]
    runs: list[tuple[dict[str, Any], Scenario]]
    notes: list[str] = field(default_factory=list)


def load_plan(source: Source, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Load and check a scenario or a sweep.

    Paths in a file are relative to that file. All others are relative to the current folder.
    """
    label = "scenario" if isinstance(source, Mapping) else os.fspath(source)
    # The label names the run's folder too.
    origin = Origin(os.getcwd() if label == os.curdir else label, tuple(overrides or ()))
    choice: dict[str, Any] = {}
    try:
        values, folder = (_plain(source), Path.cwd()) if isinstance(source, Mapping) else _read(origin.label)
        changes = {key: anchored(_plain(value, key), Path.cwd(), key) for key, value in (overrides or {}).items()}
        config = fado.Config(values, folder, changes) if fado.is_config(values) else None
        if config:
            axes, changes = config.axes, config.other_changes
        else:
            values, axes, changes = _split_sweep(anchored(values, folder), changes)
        # The first release stored a plug-in's paths as they were typed, and opened them from the current folder.
        is_stored = Path(origin.label).name == RunFolder(folder).scenario.name and RunFolder(folder).private.is_dir()
        folders = {"": Path.cwd() if is_stored else folder} | dict.fromkeys(changes, Path.cwd())
        for key in axes:
            folders[key] = Path.cwd() if {"sweep", f"sweep.{key}"}.intersection(origin.overridden) else folder
        if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
            raise BadSetting("sweep", f"it has {count} runs, and at most {MAX_RUNS} are allowed")
        runs, meant, apps = [], dict[str, str](), AppReader()
        for combination in itertools.product(*axes.values()):
            choice = dict(zip(axes, combination, strict=True))
            one = anchored(config.scenario(choice), folder) if config else plain_copy(values)
            # From the outside in, so that `attacks` does not undo `attacks.0.rate`.
            swept = [] if config else sorted(choice.items(), key=lambda item: item[0].count("."))
            for key, value in swept:
                one = one if is_switched_off(key, choice) else overridden(one, key, plain_copy(value))
            as_labelled = repr(one)
            for key, value in changes.items():
                one = one if is_switched_off(key, choice) else overridden(one, key, plain_copy(value))
                if meant.setdefault(f"{key} {one!r}", as_labelled) != as_labelled or _is_chosen(key, choice):
                    raise BadSetting(key, "the sweep varies this, so its labels would be wrong. Set the swept key.")
            if axes and isinstance(one, dict):
                one = {"workers": 1} | one  # The runs side by side fill the cores.
            runs.append((choice, resolve(apps.completed(with_anchored_files(one, folders)))))
    except BadSetting as error:
        raise origin.blame(error, choice) from error.__cause__
    return Plan(origin, axes, runs, config.notes() if config else apps.notes)


def load_new_plan(source: Source, overrides: Mapping[str, Any] | None = None) -> Plan:
    """Do `load_plan` for new runs, which cannot use an earlier version of the rules."""
    plan = load_plan(source, overrides)
    for choice, scenario in plan.runs:
        try:
            check_new_task(scenario)
        except BadSetting as error:
            raise plan.origin.blame(error, choice) from None
    return plan


def _is_chosen(key: str, choice: dict[str, Any]) -> bool:
    """Whether a swept option spells out the value at `key`."""
    for swept, option in choice.items():
        if key.startswith(f"{swept}."):
            for part in key.removeprefix(f"{swept}.").split("."):
                if isinstance(option, list):
                    option = {str(n): item for n, item in enumerate(option)}
                option = (option if isinstance(option, dict) else {"name": option}).get(part)
            if option is not None:
                return True
    return False


def parse_overrides(texts: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` pairs, with each value as YAML. They apply in order."""
    overrides: dict[str, Any] = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value) or ":" in key:
            raise InputError(f"--set {key.partition(':')[0]}: write KEY=VALUE, such as clients.count=10")
        overrides.pop(key, None)
        try:
            overrides[key] = read_yaml(value)
        except BadSetting as error:
            raise InputError(f"--set {key}: {error}") from None
    return overrides


def _plain(value: Any, key: str = "") -> Any:
    return plain_copy(with_named_objects(value, key))


def _read(name: str) -> tuple[Any, Path]:
    """Read a file or a bundled scenario. Return its values, and the folder that its paths are relative to."""
    path = Path(name).expanduser()
    app = path.parent if path.name == project.FILE else path
    if os.path.isfile(app / project.FILE):
        return {"flower": {"app": str(app.absolute())}}, app.absolute()
    # A folder may well bear a scenario's name: `run drop --out drop`.
    if name in BUNDLED and not path.is_file():
        path = BUNDLED[name]
    if not path.exists() and not path.suffix:
        raise BadSetting("", f"no file or bundled scenario has this name. {suggestion(name, BUNDLED)}")
    if path.is_dir():
        problem = f"this is a folder, with no {project.FILE} of a Flower app"
        raise BadSetting("", f"{problem}. Name a scenario file; a run's own is scenario.yaml")
    values = read_yaml_file(path)
    if values is None:
        raise BadSetting("", "it holds no key. To run the defaults, write {}")
    open_objects(path.parent)  # Whoever names a scenario lets it run its code.
    return values, path.absolute().parent


def _split_sweep(values: Any, changes: dict[str, Any]) -> tuple[Any, dict[str, list[Any]], dict[str, Any]]:
    """Return the scenario without its sweep, the sweep, and the remaining overrides. Setting a swept key pins it."""
    if not isinstance(values, dict):
        return values, {}, changes
    axes = changes.get("sweep", values.get("sweep")) or {}
    if not isinstance(axes, dict):
        raise BadSetting("sweep", "expected dotted keys, each with a list of values")
    axes = axes | {key.removeprefix("sweep."): value for key, value in changes.items() if key.startswith("sweep.")}
    changes = {key: value for key, value in changes.items() if key.partition(".")[0] != "sweep"}
    axes = {str(key): options for key, options in axes.items() if key not in changes}
    for key, options in axes.items():
        if not isinstance(options, list) or not options:
            raise BadSetting(
                f"sweep.{key}", "expected a list of values. Write a nested key with dots: server.aggregator"
            )
        if any(repr(option) in map(repr, options[:n]) for n, option in enumerate(options[:MAX_RUNS])):
            raise BadSetting(f"sweep.{key}", "a value is listed twice")
        if outer := [changed for changed in changes if key.startswith(f"{changed}.")]:
            raise BadSetting(f"sweep.{key}", f"setting all of {outer[0]} would undo this. Set its keys one by one.")
    return {key: value for key, value in values.items() if key != "sweep"}, axes, changes
