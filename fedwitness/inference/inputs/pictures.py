"""Reads a picture, or a folder of them, as the training pictures were read."""

import math
import unicodedata
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.notes import counted
from fedwitness.fl_nodes.data.samples import DataError
from fedwitness.fl_nodes.data.sets.image_folder import MAX_PIXEL_BYTES, SUFFIXES, files_in
from fedwitness.fl_nodes.data.sets.pictures import decoded

from ...errors import InputError
from ...runs.results import first_few
from .raw import Labels, RawInputs
from .task_format import TaskFormat
from .units import white_of


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_pictures(path: Path, task: TaskFormat, notes: list[str]) -> RawInputs:
    """Read one picture, or those of a folder at any depth, in sorted order. A folder's name may be their class."""
    if len(task.input_shape) != 3 or task.input_shape[0] not in (1, 3):
        raise InputError(f"the task takes no pictures, but inputs of the shape {task.input_shape}. Name one file.")
    if not (white := white_of(task)):
        raise InputError("the scale of the task's pixels cannot be told. Save the pictures in that scale, as an .npz.")
    found = list(files_in(path)) if path.is_dir() else [path]
    if not (files := list(filter(is_picture, found))):
        raise InputError("it holds no picture")
    if others := [str(file.relative_to(path)) for file in found if not is_picture(file)]:
        notes.append(f"Left out what is not a picture: {first_few(others)}.")
    if len(files) * math.prod(task.input_shape) > MAX_PIXEL_BYTES:
        raise InputError(f"its {len(files)} pictures take more than {MAX_PIXEL_BYTES} bytes. Name fewer at a time.")
    try:
        x = _pixels(files, task, notes)
    except DataError as error:
        raise InputError(str(error)) from None
    labels = partial(_folder_labels, [file.relative_to(path).parts[:-1] for file in files], task)
    has_labels = task.targets == "classes" and any(file.parent != path for file in files) and path.is_dir()
    return RawInputs(x if white == 255 else x / 255.0, labels if has_labels else None, files=list(map(str, files)))


def _pixels(files: Sequence[Path], task: TaskFormat, notes: list[str]) -> NDArray[np.uint8]:
    channels, height, width = task.input_shape
    x, greyed = np.empty((len(files), *task.input_shape), np.uint8), 0
    with closing(decoded(files, task.picture_size)) as pictures:
        for n, pixels in enumerate(pictures):
            if pixels.shape[1:] != (height, width):
                advice = f" To resize them, add --set data.size={width}." * (height == width)
                size = f"{pixels.shape[2]}x{pixels.shape[1]}"
                raise InputError(f"{files[n].name} is {size}, and the task's pictures are {width}x{height}.{advice}")
            if len(pixels) > channels:
                greyed += bool((pixels != pixels[0]).any())
                pixels = _grey(pixels)
            x[n] = pixels
    if greyed:
        notes.append(f"Turned {counted(greyed, 'picture')} in colour to grey, as the training pictures were.")
    return x


def _grey(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    from PIL import Image

    return np.asarray(Image.fromarray(pixels.transpose(1, 2, 0)).convert("L"))


def _folder_labels(folders: Sequence[tuple[str, ...]], task: TaskFormat) -> Labels:
    """Give each picture the class that the outermost of its folders to name one names."""
    classes = {label: n for n, label in enumerate(task.labels)}
    named = ([unicodedata.normalize("NFC", name) for name in names] for names in folders)
    y = np.array([next((classes[name] for name in names if name in classes), -1) for names in named], np.int64)
    if (y < 0).all():
        raise InputError(f"no folder is named as a class: {first_few(task.labels, 10)}")
    return Labels(y[y >= 0], y >= 0)
