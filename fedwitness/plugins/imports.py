"""Imports the modules beside a plug-in under names of their own, so that two folders may each have a `layers.py`.

An `import` statement in a plug-in or a helper goes to its `Folder`. The real name of a helper spells its folder,
so a pickle finds it in any process. An import by plain name (`importlib`, a user's pickle) gets an `_Alias`.
"""

import builtins
import importlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import machinery, util
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

__path__: list[str] = []  # Each folder is a package under this module.

_FOLDER = r"_(2f[0-9a-f]*)"  # An absolute path in hex.
_PREFIX = re.compile(rf"{re.escape(__name__)}\.{_FOLDER}(?:\.{_FOLDER})?\.?")
_folders: dict[Path, "Folder"] = {}


class Folder:
    """The modules that the plug-ins of one folder share."""

    def __init__(self, path: Path) -> None:
        self.path = self.root = path
        while (self.root / "__init__.py").is_file() and self.root.name.isidentifier():
            self.root = self.root.parent
        self._name = f"{__name__}.{_as_module_name(path)}"
        self._own_package = path.relative_to(self.root).parts
        self._inserted: list[Path] = []
        self._appended: list[Path] = []
        self._others_path: set[str] | None = None
        self.sources: dict[Path, bytes] = {}
        self.builtins = vars(builtins) | {"__import__": self._import}

    @classmethod
    def at(cls, path: Path) -> "Folder":
        if path not in _folders:
            _folders[path] = cls(path)
        return _folders[path]

    @classmethod
    def up_to_date(cls, path: Path) -> "Folder":
        """Forget the folder's modules if one of their files has changed, as it may in a notebook."""
        folder = cls.at(path)
        if folder.root != cls(path).root or any(
            not file.is_file() or file.read_bytes() != source for file, source in list(folder.sources.items())
        ):
            for name in [name for name in list(sys.modules) if f"{name}.".startswith(f"{folder._name}.")]:
                del sys.modules[name]
            del _folders[path]
        return cls.at(path)

    def load(self, file: Path) -> ModuleType:
        """Import a file of this folder, after the packages that hold it."""
        package = ".".join([self._name, *self._own_package])
        is_importable = file.stem.isidentifier() and not (self.path / file.stem / "__init__.py").exists()
        name = f"{package}.{file.stem if is_importable else _as_module_name(file)}"
        if name in sys.modules:
            return sys.modules[name]
        with self._adopting_paths():
            return importlib.import_module(name)

    def locate(self, name: str, *, or_above: bool = True) -> Path | None:
        """Return the folder that holds this top-level module, or None if Python is to find it, as for a library.

        With `or_above`, the name may be that of a folder above the plug-in, though it has no __init__.py.
        """
        if name in sys.stdlib_module_names or name in ("fedwitness", "__main__"):
            return None
        if found := next((place for place in self._inserted if _has_module(place, name)), None):
            return found
        places = [self.root] if self._own_package[:1] == (name,) else []
        on_path = set(map(os.path.abspath, sys.path))
        places += [self.path, *self._appended, self.root, *(up for up in self.root.parents if str(up) in on_path)]
        if found := next((place for place in places if _has_module(place, name)), None):
            return None if _is_installed(name) else found
        # A package with no __init__.py comes last, as in Python.
        above = [up.parent for up in (self.root, *self.root.parents) if or_above and up.name == name]
        places = [*self._inserted, *places, *above]
        found = next((place for place in places if os.path.isdir(place / name)), None)
        return None if not found or _is_installed(name) or _is_importable(name) else found

    def real_name(self, name: str, *, or_above: bool = True) -> str | None:
        if not (place := self.locate(name.partition(".")[0], or_above=or_above)):
            return None
        inner = self._own_package if place == self.path else () if place == self.root else (_as_module_name(place),)
        return ".".join([self._name, *inner, name])

    def _import(self, name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        self._note_paths()
        # C code, such as pickle's, passes a list, and then looks for the plain name in sys.modules.
        if level or fromlist == [] or not (real := self.real_name(name)):
            module = builtins.__import__(name, scope, local, fromlist, level)
            if self._others_path is not None:  # A library may extend the path for itself.
                self._others_path.update(entry for entry in sys.path if not self._has_adopted(entry))
            return module
        module = builtins.__import__(real, scope, local, fromlist, 0)
        return module if fromlist else sys.modules[real.removesuffix(name) + name.partition(".")[0]]

    @contextmanager
    def _adopting_paths(self) -> Iterator[None]:
        """Take what a plug-in adds to `sys.path` as it loads, and search it for this folder alone."""
        self._others_path = set(sys.path)
        try:
            yield
        finally:
            self._note_paths()
            others, self._others_path = self._others_path or (), None
            sys.path[:] = [entry for entry in sys.path if entry in others or not self._has_adopted(entry)]

    def _note_paths(self) -> None:
        if (others := self._others_path) is None:
            return
        for n, entry in enumerate(sys.path):
            is_own = entry not in others and os.path.isdir(entry) and not holds_libraries(entry)
            if is_own and not self._has_adopted(entry):
                place = Path(os.path.abspath(entry))
                if others.intersection(sys.path[n:]):
                    self._inserted.insert(0, place)
                else:
                    self._appended.append(place)

    def _has_adopted(self, entry: str) -> bool:
        return Path(os.path.abspath(entry)) in (*self._inserted, *self._appended)


def plain_names(text: str) -> str:
    """Return a message with each module named as the user knows it."""
    return _PREFIX.sub("", text)


def _as_module_name(path: Path) -> str:
    return f"_{bytes(path).hex()}"


def _path_of(in_hex: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(in_hex)))


def _has_module(folder: Path, name: str) -> bool:
    endings = (".py", "/__init__.py", *machinery.EXTENSION_SUFFIXES)
    return any(os.path.isfile(f"{folder}/{name}{ending}") for ending in endings)


@cache
def holds_libraries(entry: str) -> bool:
    """Whether packages are installed in this folder."""
    return os.path.isabs(entry) and any(Path(entry).glob("*.dist-info"))


def _is_installed(name: str) -> bool:
    return bool(machinery.PathFinder.find_spec(name, list(filter(holds_libraries, sys.path))))


def _is_importable(name: str) -> bool:
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if not isinstance(finder, _Finder))
    return any(spec and spec.origin for spec in specs)


def _owner(module: str) -> Folder | None:
    found = _PREFIX.match(module)
    return Folder.at(_path_of(found[1])) if found else None


def _real_name_for_caller(name: str) -> str | None:
    """Return a helper's real name: for the plug-in that is running or, if none is, the only folder that has it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if folder := _owner(str(frame.f_globals.get("__name__"))):
            return folder.real_name(name, or_above=False)
        frame = frame.f_back
    found = [real for folder in list(_folders.values()) if (real := folder.real_name(name, or_above=False))]
    is_ordinary = found and machinery.PathFinder.find_spec(name.partition(".")[0])
    return found[0] if len(found) == 1 and not is_ordinary else None


class _Source(machinery.SourceFileLoader):
    """Runs a user's file from its source. Cached bytecode would miss an edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        folder = _owner(fullname)
        assert folder
        source = folder.sources[Path(self.path)] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        folder = _owner(self.name)
        assert folder
        vars(module)["__builtins__"] = folder.builtins
        super().exec_module(module)


class _Alias(ModuleType):
    """Stands in `sys.modules` under a plain name, for the helper of whichever plug-in uses it."""

    def __getattribute__(self, attribute: str) -> Any:
        if attribute in ("__name__", "__spec__", "__loader__", "__class__"):
            return super().__getattribute__(attribute)
        if not (real := _real_name_for_caller(self.__name__)):
            raise AttributeError(f"no module {self.__name__!r} is beside this plug-in")
        return getattr(importlib.import_module(real), attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if (
            attribute.startswith("__")
            or isinstance(value, _Alias)
            or not (real := _real_name_for_caller(self.__name__))
        ):
            super().__setattr__(attribute, value)
        else:
            setattr(importlib.import_module(real), attribute, value)


class _Finder:
    """Finds the real names, and makes the aliases."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> machinery.ModuleSpec | None:
        if not (folder := _owner(name)):
            is_plain = path is None or isinstance(sys.modules.get(name.partition(".")[0]), _Alias)
            real = _real_name_for_caller(name) if is_plain else None
            return machinery.ModuleSpec(name, self) if real and util.find_spec(real) else None  # type: ignore[arg-type]
        if in_hex := re.fullmatch(_FOLDER, name.rpartition(".")[2]):
            place = folder.root if name == folder._name else _path_of(in_hex[1])
            if place.is_file():
                return util.spec_from_file_location(name, place, loader=_Source(name, str(place)))
            package = machinery.ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [str(place)]
            return package
        loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_Source, [".py"])
        specs = (machinery.FileFinder(place, *loaders).find_spec(name) for place in path or ())
        return next(filter(None, specs), None)

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module(_real_name_for_caller(module.__name__) or module.__name__)


sys.meta_path.insert(0, _Finder())
