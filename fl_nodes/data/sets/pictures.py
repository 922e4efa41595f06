"""Decodes picture files."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..samples import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow frees Python's lock while it decodes and resizes, which is most of the time only for a large picture.
_LEAST_PIXELS_FOR_THREADS = 2**16
_MOST_THREADS = 8
_PICTURES_AT_ONCE = 32


def decoded(files: Sequence[Path], side: int | None) -> Generator[NDArray[np.uint8], None, None]:
    """Yield each picture as (1 or 3 channels, height, width), resized to a square of that `side` if it is given."""
    read = partial(_pixels, side=side)
    with opened(files[0]) as image:
        is_small = math.prod(image.size) < _LEAST_PIXELS_FOR_THREADS
    if is_small:
        yield from map(read, files)
        return
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as threads:
        for start in range(0, len(files), _PICTURES_AT_ONCE):
            yield from threads.map(read, files[start : start + _PICTURES_AT_ONCE])


@contextmanager
def opened(file: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError("data.path", f"cannot read the picture {file}: {error}") from None


def _pixels(file: Path, side: int | None) -> NDArray[np.uint8]:
    """Return a picture as a viewer shows it: upright, and on white."""
    from PIL import Image, ImageOps

    with opened(file) as image:
        if image.mode in ("I", "F"):
            raise ValueError("its pixels have 32 bits, so their range is unknown. Put such pictures in an .npz")
        mode = "L" if image.mode in ("1", "L", "LA") or image.mode.startswith("I;16") else "RGB"
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):  # `convert` would clip all above 255 to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        if image.mode != mode:
            image = image.convert(mode)
        return np.atleast_3d(np.asarray(image.resize((side, side)) if side else image)).transpose(2, 0, 1)
