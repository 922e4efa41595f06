"""A user's own pictures, in a folder for each class."""

import os
import unicodedata
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from .. import meaning
from ..notes import counted, some
from ..samples import DataError, DataSet, Samples, image_set, split
from ..source import DataSource
from .pictures import decoded, opened

MAX_PIXEL_BYTES = 4 * 2**30
MAX_SIDE = 1024
# A scanner that stores 12 bits in 16 would be left with 16 greys.
_LEAST_GREYS = 64
SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
# What Windows and macOS leave in a folder, besides names that start with a dot.
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx")
_TEST_FOLDERS = ("test", "val", "valid", "validation")

# Each class's name, with its files.
_Listing = dict[str, list[Path]]


@dataclass(frozen=True)
class ImageFolder(DataSource):
    """Your own pictures, in a folder for each class, or in such folders under train/ and test/.

    `size` resizes each to that many pixels square. Pictures of different sizes need it.
    """

    size: Annotated[int, Field(ge=4, le=MAX_SIDE)] | None = None
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.2
    default_model = "cnn"

    def shape(self, path: Path) -> DataSet:
        if not path.is_dir():
            raise DataError("data.path", f"{path} is a file. Name the folder that holds a folder for each class.")
        roots, unused = _split_folders(path)
        listings, others = zip(*map(_list_classes, roots), strict=True)
        classes = sorted({name for listing in listings for name in listing})
        if len(classes) < 2:
            problem = f"{roots[0]} has pictures in {counted(len(classes), 'folder')}"
            raise DataError("data.path", f"{problem}. It needs a folder for each of two or more classes.")
        for root, listing in zip(roots, listings, strict=True):
            if not any(listing.values()):
                raise DataError("data.path", f"{root} holds no folder with pictures")
        if len(listings) == 2 and (untrained := listings[1].keys() - listings[0].keys()):
            raise DataError("data.path", f"{roots[1]} has the class {min(untrained)!r}, and {roots[0]} has not")
        x = self._pictures([file for listing in listings for name in classes for file in listing.get(name, [])])
        labels = [np.repeat(np.arange(len(classes)), [len(own.get(name, [])) for name in classes]) for own in listings]
        parts = list(map(Samples, np.split(x, [len(labels[0])]), labels))
        with opened(first := next(iter(listings[0].values()))[0]) as image:
            if image.mode.startswith("I;16") and parts[0].x.max() < _LEAST_GREYS:
                problem = f"pictures such as {first} have 16 bits and use only the low ones, which would be cut off"
                raise DataError("data.path", f"{problem}. Scale them to 0 to 65535, or put them in an .npz.")
        train, test = parts if len(parts) == 2 else split(parts[0], self.test_fraction, self.wanted_test_samples)
        notes = [f"Left out the folder {folder.name}, as {roots[1].name} is the test set." for folder in unused]
        if left_out := [str(file.relative_to(path)) for files in others for file in files]:
            notes.append(f"Left out what is not a picture in a class's folder: {some(left_out)}.")
        names = [meaning.class_("folder", name) for name in classes]
        return replace(image_set(train, test, len(classes)), meaning=names, notes=notes)

    def _pictures(self, files: list[Path]) -> NDArray[np.uint8]:
        """Read the pictures into one array, which is grey unless one of them has colour."""
        x = np.empty((len(files), 0, 0, 0), np.uint8)
        with closing(decoded(files, self.size)) as pictures:
            for n, pixels in enumerate(pictures):
                if (n and pixels.shape[1:] != x.shape[2:]) or max(pixels.shape[1:]) > MAX_SIDE:
                    shapes = {files[0]: x.shape, files[n]: pixels.shape}
                    found = ", and ".join(f"{file} is {shape[-1]}x{shape[-2]}" for file, shape in shapes.items())
                    problem = f"{found}, but the pictures need one size, of at most {MAX_SIDE} pixels a side"
                    raise DataError("data.size", f"{problem}. Set this to resize them, such as to 64.")
                if len(pixels) > x.shape[1]:
                    _require_room(len(files), pixels)
                    x = np.repeat(x, len(pixels), axis=1) if n else np.empty((len(files), *pixels.shape), np.uint8)
                x[n] = pixels
        return x


def _require_room(count: int, pixels: NDArray[np.uint8]) -> None:
    if count * pixels.size > MAX_PIXEL_BYTES:
        problem = f"{count} pictures of {pixels.shape[2]}x{pixels.shape[1]} take more than {MAX_PIXEL_BYTES} bytes"
        raise DataError("data.size", f"{problem}. Set a smaller size.")


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _is_system_file(entry.name))


def _split_folders(path: Path) -> tuple[list[Path], list[Path]]:
    """Find the one or two folders that hold the classes' folders, and the further splits that are not read."""
    folders = {entry.name.lower(): entry for entry in _entries(path) if entry.is_dir()}
    tests = [folders[name] for name in _TEST_FOLDERS if name in folders]
    # Beside other folders, train is a class.
    if "train" in folders and len(folders) == 1 + len(tests):
        return [folders["train"], *tests[:1]], tests[1:]
    for folder in folders.values():
        inner = [entry.name for entry in _entries(folder) if entry.is_dir()]
        if inner and any(word in folder.name.lower() for word in ("train", "test")) and len(folders) <= 4:
            problem = f"{folder} looks like a split, not a class"
            raise DataError(
                "data.path", f"{problem}. Name the splits train and test, with no other folder beside them."
            )
    return [path], []


def _list_classes(root: Path) -> tuple[_Listing, list[Path]]:
    """List the classes that have pictures, and all else that the folder holds."""
    listing, others = {}, []
    for entry in _entries(root):
        files = list(files_in(entry)) if entry.is_dir() else []
        if pictures := [file for file in files if file.suffix.lower() in SUFFIXES]:
            listing[unicodedata.normalize("NFC", entry.name)] = pictures  # macOS stores names decomposed.
        others += [file for file in files if file.suffix.lower() not in SUFFIXES] if pictures else [entry]
    return listing, others


def files_in(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, in sorted order. A link to a folder is not followed."""
    with os.scandir(folder) as entries:
        visible = sorted((entry for entry in entries if not _is_system_file(entry.name)), key=lambda entry: entry.name)
    for entry in visible:
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(folder / entry.name)
        elif entry.is_file():
            yield folder / entry.name
