"""The only place where a name becomes an object."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import create_model

from fedwitness.attacks.registry import ATTACKS
from fedwitness.fl_nodes.data.partitions import PARTITIONS
from fedwitness.fl_nodes.defenses.fedavg import AGGREGATORS
from fedwitness.fl_nodes.learning import models

from ..errors import BadSetting, suggestion
from ..settings.section import Section
from .schema import PlugIn

Factory = Callable[..., Any]


def split_file_reference(name: str) -> tuple[str, str] | None:
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") else None


@dataclass(frozen=True)
class Kind:
    """A kind of plug-in. `group` is its entry-point group; without one, users cannot add to the kind."""

    noun: str
    built_in: Mapping[str, Factory]
    group: str | None = None
    supplied: tuple[str, ...] = ()

    def names(self) -> list[str]:
        installed = sorted(entry_points(group=self.group).names) if self.group else []
        return list(dict.fromkeys([*self.built_in, *installed]))

    def find(self, name: str) -> Factory:
        if name in self.built_in:
            return self.built_in[name]
        if self.group and (reference := split_file_reference(name)):
            return _from_file(Path(reference[0]), reference[1])
        for entry in entry_points(group=self.group, name=name) if self.group else ():
            loaded: Factory = _guarded(f"loading {entry.value}", entry.load)
            return loaded
        own = " Your own is written file.py:Object." if self.group else ""
        raise BadSetting(
            "name", f"no {self.noun} is named {name!r:.80}. {suggestion(name, self.names())}{own}"
        )

    def parameters(self, factory: Factory) -> dict[str, inspect.Parameter]:
        signature = _guarded("reading its parameters", partial(inspect.signature, factory))
        return {
            name: parameter
            for name, parameter in signature.parameters.items()
            if name not in self.supplied
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def defaults(self, factory: Factory) -> dict[str, Any]:
        """Those that a scenario file can hold."""
        parameters = self.parameters(factory).items()
        return {n: p.default for n, p in parameters if type(p.default) in (type(None), bool, int, float, str)}

    def bind(self, entry: PlugIn, **supplied: Any) -> Callable[[], Any]:
        """The plug-in's factory with its checked parameters. It gets those of `supplied` that it asks for."""
        factory = self.find(entry.name)
        parameters = self.parameters(factory)
        if taken := parameters.keys() & type(entry).model_fields.keys():
            raise BadSetting(
                "name", f"its parameter {min(taken)!r} is a key of the scenario's own. Rename it."
            )
        if unknown := entry.parameters.keys() - parameters.keys():
            raise BadSetting(min(unknown), f"unknown key. {self._hint(min(unknown), entry, factory)}")
        # A default needs no check, and need not match its own annotation.
        defaults = [(name, type(value), value) for name, value in self.defaults(factory).items()]
        given = {n: v for n, v in entry.parameters.items() if (n, type(v), v) not in defaults}
        due = [p for name, p in parameters.items() if name in given or p.default is p.empty]
        checked = _guarded("reading its parameters", partial(_shape_of, factory, due)).check(given)
        wanted = {n: v for n, v in supplied.items() if n in inspect.signature(factory).parameters}
        return partial(factory, **{name: getattr(checked, name) for name in given}, **wanted)

    def _hint(self, key: str, entry: PlugIn, factory: Factory) -> str:
        if key in getattr(factory, "__annotations__", ()) and isinstance(factory, type):
            return f"{factory.__name__} declares it, but needs @dataclass to take it as a parameter."
        if owners := [name for name, other in self.built_in.items() if key in self.parameters(other)]:
            return f"{entry.name} does not take it; {' and '.join(owners)} does."
        return suggestion(key, [*type(entry).model_fields, *self.parameters(factory)])

    def build(self, entry: PlugIn) -> Any:
        return _guarded(f"creating {entry.name}", self.bind(entry))


ATTACK = Kind("attack", ATTACKS, "fedwitness.attacks")
MODEL = Kind("model", {"mlp": models.mlp, "cnn": models.cnn}, "fedwitness.models", ("input_shape", "classes"))
PARTITION = Kind("partition", PARTITIONS)
AGGREGATOR = Kind("aggregator", AGGREGATORS)
DEFENSE = Kind("defence", {})

_loaded: dict[Path, tuple[bytes, ModuleType]] = {}


def _shape_of(factory: Factory, parameters: list[inspect.Parameter]) -> type[Section]:
    fields: dict[str, Any] = {
        p.name: (Any if p.annotation is p.empty else p.annotation, ...) for p in parameters
    }
    shape = create_model("Parameters", __base__=Section, __module__=factory.__module__, **fields)
    shape.model_rebuild()  # Raises now for an annotation that names nothing.
    return shape


def _from_file(path: Path, attribute: str) -> Factory:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise BadSetting("name", f"cannot read {path}: {error.strerror}") from None
    # A notebook may edit the file between two runs.
    if path not in _loaded or _loaded[path][0] != source:
        _loaded[path] = source, _guarded(f"loading {path}", partial(_execute, path, source))
    public = {n: v for n, v in vars(_loaded[path][1]).items() if callable(v) and not n.startswith("__")}
    if attribute not in public:
        raise BadSetting(
            "name", f"{path} has no class or function {attribute!r}. {suggestion(attribute, public)}"
        )
    found: Factory = public[attribute]
    return found


def _execute(path: Path, source: bytes) -> ModuleType:
    # Under a name of its own, so that a user's attacks.py or random.py shadows nothing.
    name = f"fedwitness_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # For the files beside it.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _guarded(doing: str, users_code: Callable[[], Any]) -> Any:
    try:
        with redirect_stdout(sys.stderr):
            return users_code()
    except (Exception, SystemExit) as error:
        raise BadSetting("", f"{doing} failed: {type(error).__name__}: {error}") from error
