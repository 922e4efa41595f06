"""Pickles a user's object with all of the user's code and globals that it reads, in a repeatable way.

cloudpickle takes code apart. Its own output differs from one interpreter to the next, and names a module beside the
notebook without holding its code. Here equal objects give equal bytes, so the digest can go on a ledger.
"""

import dis
import importlib.util
import io
import os
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from .imports import holds_libraries

_PROTOCOL = 4
# Python fills in the first as it runs, and the second says where the class stood in its file or cell.
_INCIDENTAL_ATTRIBUTES = ("__slotnames__", "__firstlineno__")

# These say where a module was found.
_INCIDENTAL_MEMBERS = ("__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__")


class CannotPickle(Exception):
    """The message says what in the object is the cause."""


def dumps(value: Any) -> tuple[bytes, list[str]]:
    """Return the pickle, and the libraries' submodules that must be imported before it is loaded."""
    pickler = _Pickler(file := io.BytesIO())
    try:
        with _own_modules_by_value():
            pickler.dump(value)
    except CannotPickle:
        raise
    except Exception as error:  # An object's own __reduce__ may raise anything.
        where = f"it reads the global {pickler.failed_global!r}: " if pickler.failed_global else ""
        raise CannotPickle(f"{where}{type(error).__name__}: {error!s:.200}") from None
    return file.getvalue(), sorted(pickler.submodules)


def loads(content: bytes, sha256: str) -> Any:
    """Load a pickle that `dumps` made. Its classes are copies: the user's live ones are never touched."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> str:
            return f"{sha256}-{number}"

    return Unpickler(io.BytesIO(content)).load()


class _Pickler(pickle._Pickler):
    """The pure Python pickler, since only it lets a subclass handle sets and the memo."""

    dispatch_table = cloudpickle.Pickler.dispatch_table

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.submodules: set[str] = set()
        self.failed_global: str | None = None
        self._cloudpickler = cloudpickle.Pickler(io.BytesIO(), _PROTOCOL)
        self._global_names: dict[int, str] = {}
        self._class_numbers: dict[str, int] = {}

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        try:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
        except Exception:
            self.failed_global = self.failed_global or self._global_names.get(id(obj))
            raise

    def memoize(self, obj: Any) -> None:
        if type(obj) not in (str, bytes, tuple):  # Whether two equal ones are the same object is an accident.
            super().memoize(obj)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> int | None:
        """Replace the random id by which cloudpickle would find, and overwrite, the user's live class."""
        if type(obj) is str and obj in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID:
            return self._class_numbers.setdefault(obj, len(self._class_numbers))
        return None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (set, frozenset):
            return type(obj), (sorted(obj, key=repr),)
        if type(obj) is CodeType:
            _refuse_own_imports(obj)
            # Tracebacks then count lines from the function's start, wherever it stood.
            return self.dispatch_table[CodeType](obj.replace(co_filename=f"<{obj.co_qualname}>", co_firstlineno=1))
        if obj is sys.modules.get("__main__"):
            raise CannotPickle("it refers to the module __main__. Use that module's globals by their names")
        if _is_own(obj):  # With its members as its state, since the modules of a package refer to each other.
            members = {name: value for name, value in vars(obj).items() if name not in _INCIDENTAL_MEMBERS}
            return ModuleType, (obj.__name__,), dict(sorted(members.items()))
        if (torch := sys.modules.get("torch")) and type(obj) is torch.Tensor and obj.layout == torch.strided:
            return _reduce_tensor(obj)
        reduced = self._cloudpickler.reducer_override(obj)
        if reduced is not NotImplemented and type(obj) is FunctionType:
            self._tidy_function(obj, reduced[1][1], reduced[2][1])
        elif reduced is not NotImplemented and len(reduced) > 2:
            attributes = reduced[2][0]
            for name in *_INCIDENTAL_ATTRIBUTES, *(() if attributes.get("__annotations__") else ["__annotations__"]):
                attributes.pop(name, None)
        return reduced

    def _tidy_function(self, function: FunctionType, base_globals: dict[str, Any], slots: dict[str, Any]) -> None:
        if "globals" in function.__code__.co_names:
            raise CannotPickle(f"{function.__qualname__} calls globals(). Use the globals by their names")
        for name in base_globals.keys() - {"__name__"}:  # Such as the script's path.
            del base_globals[name]
        # Which of these are loaded depends on what else the notebook has run.
        self.submodules.update(module.__name__ for module in slots["_cloudpickle_submodules"] if not _is_own(module))
        slots["_cloudpickle_submodules"] = []
        slots["__globals__"] = dict(sorted(slots["__globals__"].items()))
        self._global_names.update({id(value): name for name, value in slots["__globals__"].items()})


def _reduce_tensor(tensor: Any) -> Any:
    """PyTorch's own pickle of a tensor holds a memory address."""
    import torch

    if tensor.is_quantized or tensor.is_meta:
        return NotImplemented
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return rebuild_tensor, (content, tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def rebuild_tensor(content: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    """Undo `_reduce_tensor`. Stored objects call it by this name."""
    import torch

    tensor = torch.empty(shape, dtype=dtype)
    tensor.reshape(-1).view(torch.uint8).numpy()[:] = content
    return tensor.requires_grad_(requires_grad)


def _refuse_own_imports(code: CodeType) -> None:
    """A module that a function imports as it runs would not be in the pickle, so an edit of it would go unnoticed."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for level, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname == "IMPORT_NAME" and (level.argval or _is_own_name(instruction.argval.partition(".")[0])):
            module = "." * level.argval + instruction.argval
            raise CannotPickle(f"{code.co_qualname} imports your module {module!r}. Import it outside the function")


def _is_own_name(name: str) -> bool:
    if name in sys.modules:
        return name == "__main__" or _is_own(sys.modules[name])
    spec = importlib.util.find_spec(name)
    return spec is not None and _is_own_source(name, spec.origin, spec.submodule_search_locations)


def _is_own(module: Any) -> bool:
    """Whether a module is the user's Python code, and not part of Python, a library or fedwitness."""
    if type(module) is not ModuleType:
        return False
    members = vars(module)
    return _is_own_source(members.get("__name__", ""), members.get("__file__"), members.get("__path__"))


def _is_own_source(name: str, file: Any, package_folders: Any) -> bool:
    top = name.partition(".")[0]
    if top in ("fedwitness", "__main__") or top in sys.stdlib_module_names:
        return False
    if file is None:  # A package with no __init__.py.
        return any(not _is_in_a_library(folder) for folder in package_folders or ())
    return isinstance(file, str) and file.endswith(".py") and not _is_in_a_library(os.path.dirname(file))


@cache
def _is_in_a_library(folder: str) -> bool:
    folder = os.path.abspath(folder)
    if folder == sysconfig.get_path("stdlib") or holds_libraries(folder):
        return True
    return folder != os.path.dirname(folder) and _is_in_a_library(os.path.dirname(folder))


@contextmanager
def _own_modules_by_value() -> Iterator[None]:
    registered = cloudpickle.list_registry_pickle_by_value()
    tops = {name: module for name, module in list(sys.modules.items()) if "." not in name and name not in registered}
    own = [module for name, module in tops.items() if _is_own(module) and module.__name__ == name]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)
