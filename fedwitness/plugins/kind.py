"""A kind of plug-in: its names, and the check of its parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import create_model

from ..errors import BadSetting, suggestion
from ..settings.groups import PlugIn
from ..settings.section import Section
from .files import guarded, load_file, load_object, split_file_reference
from .object_names import OBJECT_NAME, known_object

Factory = Callable[..., Any]


@dataclass(frozen=True)
class Kind:
    """A kind of plug-in, such as models or attacks. It finds one by name, checks its parameters and builds it.

    `group` is its entry-point group. `supplied` are the parameters that the run gives, not the scenario.
    `from_module` makes a factory of a whole module, for a kind that can be named as a bare `file.py`.
    `name_hints` and `key_hints` say where a name or a parameter that is common elsewhere belongs in a scenario.
    """

    noun: str
    built_in: Mapping[str, Factory]
    group: str
    supplied: tuple[str, ...] = ()
    from_module: Callable[[dict[str, Any]], Factory] | None = None
    name_hints: Mapping[str, str] = field(default_factory=dict, compare=False)
    key_hints: Mapping[str, str] = field(default_factory=dict, compare=False)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *sorted(entry_points(group=self.group).names)]))

    def find(self, name: str) -> Factory:
        """Return the class or function of this name: built in, a stored object, in a file, or installed."""
        found: Factory
        if name in self.built_in:
            found = self.built_in[name]
        elif OBJECT_NAME.fullmatch(name):
            found = known_object(name).content
            if isinstance(found, dict) and self.from_module:
                found = guarded(f"reading {name}", partial(self.from_module, found))
        elif (reference := split_file_reference(name)) and self.from_module and not reference[1]:
            found = guarded(f"reading {name}", partial(self.from_module, load_file(Path(name))))
        elif reference:
            found = load_object(Path(reference[0]), reference[1])
        elif entries := entry_points(group=self.group, name=name):
            found = guarded(f"loading {name}", entries[name].load)
        else:
            usual = f"{suggestion(name, self.names())} Your own is written file.py:Object."
            hint = self.name_hints.get(name.lower(), usual)
            raise BadSetting("name", f"no {self.noun} is named {name!r:.80}. {hint}")
        return found

    def parameters(self, factory: Factory) -> dict[str, inspect.Parameter]:
        signature = guarded("reading its parameters", partial(inspect.signature, factory))
        return {
            name: parameter
            for name, parameter in signature.parameters.items()
            if name not in self.supplied and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def defaults(self, factory: Factory) -> dict[str, Any]:
        """Return the parameters' defaults that a scenario file can hold."""
        parameters = self.parameters(factory).items()
        return {n: p.default for n, p in parameters if type(p.default) in (type(None), bool, int, float, str)}

    def bind(self, entry: PlugIn, **supplied: Any) -> Callable[[], Any]:
        """Bind the plug-in's factory to its checked parameters. It gets those of `supplied` that it asks for."""
        factory = self.find(entry.name)
        parameters = self.parameters(factory)
        if taken := parameters.keys() & type(entry).model_fields.keys():
            raise BadSetting("name", f"its parameter {min(taken)!r} is a key of the scenario's own. Rename it.")
        if unknown := entry.parameters.keys() - parameters.keys():
            raise BadSetting(min(unknown), f"unknown key. {self._hint(min(unknown), entry, factory)}")
        # A default needs no check, and need not match its own annotation.
        defaults = [(name, type(value), value) for name, value in self.defaults(factory).items()]
        given = {n: v for n, v in entry.parameters.items() if (n, type(v), v) not in defaults}
        due = [p for name, p in parameters.items() if name in given or p.default is p.empty]
        # Making the pydantic model is most of the cost of checking a scenario.
        checked = guarded("reading its parameters", partial(_shape_of, factory, due)).check(given) if due else None
        wanted = {n: v for n, v in supplied.items() if n in inspect.signature(factory).parameters}
        return partial(factory, **{name: getattr(checked, name) for name in given}, **wanted)

    def _hint(self, key: str, entry: PlugIn, factory: Factory) -> str:
        if key in getattr(factory, "__annotations__", ()) and isinstance(factory, type):
            return f"{factory.__name__} declares it, but needs @dataclass to take it as a parameter."
        if owners := [name for name, other in self.built_in.items() if key in self.parameters(other)]:
            return f"{entry.name} does not take it; {' and '.join(owners)} does."
        return self.key_hints.get(key) or suggestion(key, [*type(entry).model_fields, *self.parameters(factory)])

    def build(self, entry: PlugIn, base: type = object) -> Any:
        """Create an instance of the plug-in's class, which must derive from `base` or, with none, be callable."""
        if not isinstance(found := self.find(entry.name), type):
            raise BadSetting("name", f"{entry.name} must be a class, whose parameters are its settings")
        # Another library's class would fail on its parameters. A stored instance's class shows only through __new__.
        may_fit = issubclass(found, base) or "__new__" in vars(found)
        built = guarded(f"creating {entry.name}", self.bind(entry)) if may_fit else None
        if not isinstance(built, base):
            hint = f"The built-in ones are {', '.join(self.built_in)}."
            raise BadSetting("name", f"{entry.name} must be a subclass of fedwitness.{base.__name__}. {hint}")
        if base is object and not callable(built):
            raise BadSetting("name", f"{entry.name} must define __call__")
        return built


def _shape_of(factory: Factory, parameters: list[inspect.Parameter]) -> type[Section]:
    fields: dict[str, Any] = {p.name: (Any if p.annotation is p.empty else p.annotation, ...) for p in parameters}
    shape = create_model("Parameters", __base__=Section, __module__=factory.__module__, **fields)
    shape.model_rebuild()  # Raises now for an annotation that names nothing.
    return shape
