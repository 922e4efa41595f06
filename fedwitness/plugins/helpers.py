"""Lists the user's own modules that a plug-in imports, from its source, so that imports inside functions count."""

import ast
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from .files import load_file, split_file_reference
from .imports import Folder

_ANY_MODULE = "*"


def helper_files(name: str) -> list[Path]:
    """Return the files that the plug-in imports, directly or not. One that is built in or installed has none."""
    if not (reference := split_file_reference(name)):
        return []
    load_file(Path(reference[0]))  # It may add folders to the search.
    file = Path(os.path.abspath(reference[0]))
    folder = Folder.at(file.parent)
    first = {file, *_files_along(folder.root, file.parent.relative_to(folder.root).parts)}
    return sorted(with_imported(first, folder.locate) - {file})


def with_imported(files: set[Path], locate: Callable[[str], Path | None]) -> set[Path]:
    """Return these files and all that they import. `locate` gives the folder of a top-level module of the user's."""
    found: set[Path] = set()
    due = files
    while due:
        found |= due
        due = {helper for importer in due for helper in _imported_by(importer, locate)} - found
    return found


def imported_packages(name: str) -> set[str]:
    """Return the top-level names that the plug-in's file and its helpers import."""
    reference = split_file_reference(name)
    files = [Path(reference[0]), *helper_files(name)] if reference else []
    return {module.partition(".")[0] for file in files for dots, module in _imports_in(file.read_bytes()) if not dots}


def _imported_by(file: Path, locate: Callable[[str], Path | None]) -> Iterator[Path]:
    for level, module in _imports_in(file.read_bytes()):
        parts = tuple(module.split("."))
        if module == _ANY_MODULE:
            for pattern in "*.py", "*/*.py":
                yield from filter(Path.is_file, file.parent.glob(pattern))
        elif place := file.parents[min(level, len(file.parents)) - 1] if level else locate(parts[0]):
            yield from _files_along(place, parts)


def _files_along(place: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files that run when the dotted name is imported from `place`."""
    for part in parts:
        if part == _ANY_MODULE:  # A package's __all__ may name its modules.
            yield from filter(Path.is_file, place.glob("*.py"))
        elif os.path.isfile(package := place / part / "__init__.py"):
            yield package
        elif os.path.isfile(module := place / f"{part}.py"):
            yield module
            return
        place /= part


@lru_cache(maxsize=1024)
def _imports_in(source: bytes) -> list[tuple[int, str]]:
    """Return each import's number of leading dots and its dotted name. A computed name may be any module's."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing it will say so.
        return []
    imports = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                imports += [(0, alias.name) for alias in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                imports += [(level, f"{module}.{alias.name}" if module else alias.name) for alias in names]
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[first, *_]) if called in (
                "import_module",
                "__import__",
            ):
                name = str(first.value) if isinstance(first, ast.Constant) else _ANY_MODULE
                imports.append((len(name) - len(name.lstrip(".")), name.lstrip(".") or _ANY_MODULE))
    return imports
