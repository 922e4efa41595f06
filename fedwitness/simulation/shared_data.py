"""Reads a data set once for several runs: the first writes it to a file with no name, and all map that file.

The mapping is copy-on-write, so no run sees what another does to the data.
"""

import fcntl
import hashlib
import io
import mmap
import os
import pickle
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fedwitness.chaincode.records import Targets
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.events import DataRead, Emit, Event

from ..experiment.data import load_with_digest
from ..plugins.digests import files_under
from ..plugins.experiments import DATA, OBJECTIVE
from ..scenarios.schema import Data, Scenario

# The digest of what was read, and where the pickle starts. It is written last, and the arrays follow it.
_HEADER = struct.Struct("32sQ")
_ALIGNMENT = 64
# Some file systems keep times no finer than this, so a second edit within it would not show.
_CLOCK_NANOSECONDS = 2 * 10**9


def sharing_key(scenario: Scenario) -> str | None:
    """Return a text that is equal for runs that read their data alike, or None if a user's code may affect it.

    Of the plug-ins, only these are loaded before the data is read.
    """
    data, objective = scenario.data, scenario.objective.name
    if scenario.flower:
        return None
    if data.name not in DATA.built_in or data.shaper or data.downloader or objective not in OBJECTIVE.built_in:
        return None
    return repr((_reading(data), objective))


def load_shared(descriptor: int, settings: Data, emit: Emit, targets: Targets) -> tuple[DataSet, str]:
    """Do `load_with_digest` through the shared file, and close that. Only data whose files are unchanged is reused."""
    with open(descriptor, "r+b", buffering=0) as file:
        if not (version := _version(settings, targets)):
            return load_with_digest(settings, emit, targets)
        fcntl.lockf(file, fcntl.LOCK_EX)  # Unlike `flock`, it parts processes that share an open file.
        stored = os.pread(descriptor, _HEADER.size, 0)
        if any(stored):
            fcntl.lockf(file, fcntl.LOCK_UN)
            stored_version, start = _HEADER.unpack(stored)
            return _read(file, start, emit) if stored_version == version else load_with_digest(settings, emit, targets)
        events = list[Event]()
        loaded = load_with_digest(settings, events.append, targets)
        notes = [event for event in events if isinstance(event, DataRead)]
        with suppress(OSError):
            return _read(file, _write(file, version, (loaded, notes)), emit)
        file.truncate(0)  # With no room for the copy, each run reads the data itself.
        for note in notes:
            emit(note)
        return loaded


def _reading(settings: Data) -> dict[str, Any]:
    return settings.model_dump(exclude={"partition", "samples_per_client"})


def _version(settings: Data, targets: Targets) -> bytes | None:
    """Return a digest of the settings and the files' state, or None if it might not show the next edit.

    Data with no path is a download, which its checksum pins.
    """
    paths = [settings.path] if isinstance(settings.path, str) else settings.path or []
    files = [file for path in map(Path, paths) for file in (files_under(path) if path.is_dir() else [path])]
    try:
        states = [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in map(os.stat, files)]
    except OSError:  # The reader says what is wrong.
        return None
    if any(time.time_ns() - changed < _CLOCK_NANOSECONDS for changed, *_ in states):
        return None
    return hashlib.sha256(repr((_reading(settings), targets, files, states)).encode()).digest()


def _write(file: BinaryIO, version: bytes, content: object) -> int:
    """Write the file, and return where its pickle starts."""
    with open(file.fileno(), "wb", closefd=False) as buffered:
        buffered.seek(_HEADER.size)
        _Pickler(pickled := io.BytesIO(), buffered).dump(content)
        start = buffered.tell()
        buffered.write(pickled.getbuffer())
    os.pwrite(file.fileno(), _HEADER.pack(version, start), 0)
    return start


def _read(file: BinaryIO, start: int, emit: Emit) -> tuple[DataSet, str]:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    (data, sha256), notes = _Unpickler(memory, start).load()
    for note in notes:
        emit(note)
    return data, sha256


class _Pickler(pickle.Pickler):
    """Writes arrays to a file of their own, in their order in memory, which decides how a sum over them rounds."""

    def __init__(self, file: BinaryIO, arrays: BinaryIO) -> None:
        super().__init__(file)
        self._arrays = arrays

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) is not np.ndarray or value.dtype.hasobject or not value.nbytes:
            return None
        dense = value if value.flags.forc else value.copy("K")
        offset = self._arrays.seek(-self._arrays.tell() % _ALIGNMENT, os.SEEK_CUR)
        self._arrays.write(dense.ravel("K").view(np.uint8).data)
        return dense.shape, dense.dtype, offset, dense.strides, value.flags.writeable


class _Unpickler(pickle.Unpickler):
    def __init__(self, memory: mmap.mmap, start: int) -> None:
        super().__init__(io.BytesIO(memory[start:]))
        self._memory = memory

    def persistent_load(self, place: tuple[Any, ...]) -> Any:
        shape, dtype, offset, strides, is_writeable = place
        array: np.ndarray[Any, Any] = np.ndarray(shape, dtype, self._memory, offset, strides)
        array.flags.writeable = is_writeable
        return array
