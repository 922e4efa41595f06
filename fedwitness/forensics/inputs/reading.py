"""Reads labelled inputs from an .npz file, a table or arrays."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.samples import Samples

from ...errors import InputError
from ...runs.folder import PathLike
from ...runs.results import first_few
from .arrays import encode_arrays
from .task_format import TaskFormat

MAX_UNPACKED_BYTES = 2**30
_SAVE = "Save them with numpy.savez(FILE, x=inputs, y=labels)"
_OTHER_FORMATS = {b"\x93NUMPY": "one array, with no labels", b"\x89PNG": "a picture", b"\xff\xd8\xff": "a picture"}

#: A file, a pair `(x, y)`, or a mapping with `x` and `y`.
Inputs = PathLike | Mapping[str, Any] | tuple[Any, Any] | Samples


def read_inputs(given: Inputs, task: TaskFormat, notes: list[str]) -> Samples:
    """Return the inputs as the task's model takes them, with their class numbers. Remarks go into `notes`."""
    if not isinstance(given, str | os.PathLike):
        return encode_arrays(*_arrays_of(given), task, notes)
    path = Path(given).expanduser()
    try:
        with path.open("rb") as file:
            start = file.read(8)
        for mark in filter(start.startswith, _OTHER_FORMATS):
            raise InputError(f"it is {_OTHER_FORMATS[mark]}. {_SAVE}.")
        if start.startswith(b"PK\x03\x04") or path.suffix.lower() == ".npz":
            return encode_arrays(*_read_npz(path), task, notes)
        from .tables import encode_table

        return encode_table(path, task, notes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_npz(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if not all(member.filename.endswith(".npy") for member in members):
            raise InputError(f'it is no .npz file and no CSV table. {_SAVE}, or a spreadsheet as "CSV UTF-8".')
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
        with np.load(path, allow_pickle=False) as file:
            return _arrays_of(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        if "allow_pickle" in str(error):
            advice = "Convert the labels with .astype(str), and the inputs with .astype(float)."
            raise InputError(f"it holds Python objects, which could run code when read. {advice}") from None
        raise InputError(f"it is not a whole .npz file ({error!s:.100}). {_SAVE}.") from None


def _arrays_of(given: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    if isinstance(given, Mapping):
        names = {str(name).lower(): name for name in given}
        suffix = "" if "x" in names else "_test"
        if not {f"x{suffix}", f"y{suffix}"} <= names.keys():
            held = first_few([repr(name) for name in given]) or "nothing"
            raise InputError(f"it holds {held}, and not the inputs x with their right labels y. {_SAVE}.")
        given = given[names[f"x{suffix}"]], given[names[f"y{suffix}"]]
    if not isinstance(given, tuple | list | Samples) or len(pair := list(given)) != 2:
        raise InputError(f"the inputs must be a file's path, or a pair (x, y), not a {type(given).__name__}")
    return _array(pair[0], "x"), _array(pair[1], "y")


def _array(values: Any, name: str) -> NDArray[Any]:
    """Convert a list, a tensor or a data frame."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
        return np.array(array.tolist()) if array.dtype == object else array
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not an array: {error!s:.200}") from None
