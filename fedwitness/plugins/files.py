"""Users' own Python files."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import BadSetting, suggestion
from ..extras import install_hint

_loaded: dict[Path, tuple[bytes, ModuleType]] = {}


def split_file_reference(name: str) -> tuple[str, str] | None:
    """`file.py:Object` as its two halves. For a bare `file.py`, the second is empty."""
    if name.endswith(".py"):
        return name, ""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") else None


def public_name(name: str) -> str:
    """Without the user's folders, for the ledger and for tables."""
    return Path(name).name if split_file_reference(name) else name


def source_digest(name: str) -> str | None:
    reference = split_file_reference(name)
    return hashlib.sha256(_source(Path(reference[0]))).hexdigest() if reference else None


def load_file(path: Path) -> dict[str, Any]:
    source = _source(path)
    # A notebook may edit the file between two runs.
    if path not in _loaded or _loaded[path][0] != source:
        _loaded[path] = source, guarded(f"loading {path}", partial(_execute, path, source))
    return vars(_loaded[path][1])


def load_object(path: Path, attribute: str) -> Any:
    public = {name: value for name, value in load_file(path).items() if callable(value) and not name.startswith("__")}
    if not attribute:
        raise BadSetting("name", f"say which class or function of {path} is meant: write {path.name}:Object")
    if attribute not in public:
        raise BadSetting("name", f"{path} has no class or function {attribute!r}. {suggestion(attribute, public)}")
    return public[attribute]


def _source(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BadSetting("name", f"cannot read {path}: {error.strerror}") from None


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


def guarded(doing: str, users_code: Callable[[], Any]) -> Any:
    try:
        with redirect_stdout(sys.stderr):
            return users_code()
    except (Exception, SystemExit) as error:
        raise BadSetting("", f"{doing} failed: {type(error).__name__}: {error}{install_hint(error)}") from error
