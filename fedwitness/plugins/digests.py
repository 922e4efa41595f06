"""Digests of the files and folders that a user gives to plug-ins."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from fedwitness.fl_nodes.exchange.store import file_digest

from ..errors import BadSetting


def content_digest(path: Path) -> str | None:
    """Return the SHA-256 of a file, or of a folder's names and contents. None if it is neither."""
    if os.path.isdir(path):
        return joint_digest([[file.relative_to(path).as_posix(), content_digest(file)] for file in files_under(path)])
    if not os.path.isfile(path):
        return None
    try:
        return file_digest(path)
    except OSError as error:
        raise BadSetting("", f"cannot read {path}: {error.strerror}") from None


def joint_digest(parts: object) -> str:
    """Return the SHA-256 of values as JSON."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def files_under(folder: Path) -> Iterator[Path]:
    """Yield a folder's files in order, without hidden ones, bytecode and the folders of runs and sweeps."""
    seen: set[str] = set()
    for place, folders, files in os.walk(folder, followlinks=True):
        is_output = ("sweep.yaml" in files and ".lock" in files) or ("scenario.yaml" in files and "private" in folders)
        if (real := os.path.realpath(place)) in seen or (is_output and seen):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        yield from filter(Path.is_file, (Path(place, name) for name in sorted(files) if not name.startswith(".")))
