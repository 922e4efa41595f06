"""Writes a command's `--out` folder whole or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError


def require_new_folder(out: Path) -> None:
    """Raise `InputError` unless `out` is an empty folder, or could be made."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} is not an empty folder. Name a new one.")
    if not (parent := _nearest_existing(out.resolve())).is_dir():
        raise InputError(f"--out: {parent} is not a folder")


@contextmanager
def new_folder(out: Path, *, last: str) -> Iterator[Path]:
    """Yield a draft, whose content becomes `out` only if the block succeeds. No reader takes it without `last`."""
    out = out.resolve()
    parent = _nearest_existing(out)
    draft = parent / f".fedwitness-{secrets.token_hex(4)}.part"
    try:
        draft.mkdir()
    except OSError as error:
        raise InputError(f"--out: cannot write in {parent}: {error.strerror}") from None
    try:
        yield draft
        if parent == out:  # It may be a mount point or the current folder, so it is not replaced.
            for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
                path.rename(out / path.name)
        else:
            out.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
