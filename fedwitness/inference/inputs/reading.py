"""Reads inputs from an .npz file, a table, pictures or arrays."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.samples import Samples

from ...errors import InputError
from ...runs.folder import PathLike
from ...runs.results import first_few
from .arrays import read_arrays
from .raw import RawInputs
from .task_format import TaskFormat

MAX_UNPACKED_BYTES = 2**30
_SAVE = "Save them with numpy.savez(FILE, x=inputs, y=labels)"
_ONE_ARRAY = b"\x93NUMPY"
_UNLABELLED = {_ONE_ARRAY: "one array, with no labels", b"\x89PNG": "a picture", b"\xff\xd8\xff": "a picture"}

#: A file, a pair `(x, y)`, or a mapping with `x` and `y`.
Inputs = PathLike | Mapping[str, Any] | tuple[Any, Any] | Samples
_Arrays = tuple[NDArray[Any], NDArray[Any] | None]


def read_inputs(given: Inputs, task: TaskFormat, notes: list[str]) -> Samples:
    """Return labelled inputs as the task's model takes them, with their class numbers. Remarks go into `notes`."""
    with blamed_on(given):
        raw = read_raw(given, task, notes, needs_labels=True)
        assert raw.labels
        return Samples(raw.encoded(task), raw.labels().y)


def read_raw(given: Any, task: TaskFormat, notes: list[str], *, needs_labels: bool) -> RawInputs:
    """Read inputs in the units of the training data. Without `needs_labels`, they may be pictures or one array too."""
    if not isinstance(given, str | os.PathLike):
        return read_arrays(*_arrays_of(given, needs_labels), task, notes)
    from .pictures import is_picture, read_pictures
    from .tables import read_table

    path = Path(given).expanduser()
    if not needs_labels and (path.is_dir() or (is_picture(path) and path.exists())):
        return read_pictures(path, task, notes)
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(_ONE_ARRAY) and not needs_labels:
        return read_arrays(_read_npy(path), None, task, notes)
    for mark in filter(start.startswith, _UNLABELLED):
        advice = f"{_SAVE}." if needs_labels else "End its name in .png or .jpg."
        raise InputError(f"it is {_UNLABELLED[mark]}. {advice}")
    if start.startswith(b"PK\x03\x04") or path.suffix.lower() == ".npz":
        return read_arrays(*_read_npz(path, needs_labels), task, notes)
    return read_table(path, task, notes, needs_labels=needs_labels)


@contextmanager
def blamed_on(given: Any) -> Iterator[None]:
    """If the inputs are a file, put its name before any error of the block."""
    if not isinstance(given, str | os.PathLike):
        yield
        return
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or given}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{given}: {error}") from None


def _read_npy(path: Path) -> NDArray[Any]:
    try:
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise InputError(f"it is not a whole .npy file of numbers ({error!s:.100})") from None


def _read_npz(path: Path, needs_labels: bool) -> _Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if not all(member.filename.endswith(".npy") for member in members):
            raise InputError(f'it is no .npz file and no CSV table. {_SAVE}, or a spreadsheet as "CSV UTF-8".')
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
        with np.load(path, allow_pickle=False) as file:
            return _arrays_of(file, needs_labels)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        if "allow_pickle" in str(error):
            advice = "Convert the labels with .astype(str), and the inputs with .astype(float)."
            raise InputError(f"it holds Python objects, which could run code when read. {advice}") from None
        raise InputError(f"it is not a whole .npz file ({error!s:.100}). {_SAVE}.") from None


def _arrays_of(given: Any, needs_labels: bool) -> _Arrays:
    if isinstance(given, Mapping):
        names = {str(name).lower(): name for name in given}
        x, y = ("x", "y") if "x" in names else ("x_test", "y_test")
        if not needs_labels and y not in names and (x in names or len(names) == 1):
            return _array(given[names.get(x, next(iter(given)))], "x"), None
        if not {x, y} <= names.keys():
            held = first_few([repr(name) for name in given]) or "nothing"
            raise InputError(f"it holds {held}, and not the inputs x with their right labels y. {_SAVE}.")
        given = given[names[x]], given[names[y]]
    if not (needs_labels or isinstance(given, tuple | Samples)):
        return _array(given, "x"), None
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
