"""Reads files from a tar archive."""

import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TypeVar

Content = TypeVar("Content")


def read_files(
    path: Path, folder: str, names: Sequence[str], read: Callable[[IO[bytes], str], Content]
) -> list[Content]:
    """Call `read` with each file and its name. `path` is an archive that has them in `folder`, or holds them itself."""
    found = {}
    if path.is_dir():
        for name in names:
            with (path / name).open("rb") as file:
                found[name] = read(file, name)
    else:
        wanted = {f"{folder}/{name}": name for name in names}
        with tarfile.open(path) as archive:
            for member in archive:  # In its own order, since each step back would unpack it again from the start.
                if member.name in wanted and (packed := archive.extractfile(member)):
                    found[wanted[member.name]] = read(packed, wanted[member.name])
    for name in (name for name in names if name not in found):
        raise ValueError(f"it holds no {folder}/{name}")
    return [found[name] for name in names]
