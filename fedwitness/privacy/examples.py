"""Converts recovered and real inputs to what a reader knows: pictures, or rows in the data's own units."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedwitness.attacks.privacy.matching import EXAMPLES
from fedwitness.attacks.privacy.model import unscaled
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.samples import DataSet

from ..runs.privacy_results import Examples

_MOST_COLUMNS = 64
_LARGEST_SIDE = 128


def examples_of(pairs: Sequence[tuple[NDArray[Any], NDArray[Any]]], data: DataSet) -> Examples:
    """Convert the first pairs, whose inputs are scaled as the model takes them."""
    pairs = pairs[:EXAMPLES]
    inputs = np.array([[np.reshape(one, data.input_shape) for one in pair] for pair in pairs], np.float64)
    x = unscaled(data, np.nan_to_num(inputs).reshape(-1, *data.input_shape))
    if len(data.input_shape) == 3:
        darkest, brightest = (0, 255) if data.train.x.dtype == np.uint8 else (x[1::2].min(), x[1::2].max())
        images = [_png((image - darkest) / ((brightest - darkest) or 1)) for image in x]
        return Examples(images=list(zip(images[::2], images[1::2], strict=True)))
    if len(data.feature_mean):
        x = x * np.asarray(data.feature_std) + np.asarray(data.feature_mean)
    rows = np.nan_to_num(x).reshape(len(x), -1)
    spreads = np.broadcast_to(list(data.feature_std) or data.train.x.std(axis=0), data.input_shape).ravel()[
        :_MOST_COLUMNS
    ]
    digits = [-math.floor(math.log10((spread or 1) / 100)) for spread in spreads]
    shown = [[round(value, n) for value, n in zip(row, digits, strict=False)] for row in rows.tolist()]
    return Examples(
        columns=_column_names(data)[:_MOST_COLUMNS],
        rows=list(zip(shown[::2], shown[1::2], strict=True)),
        columns_left_out=max(0, rows.shape[1] - _MOST_COLUMNS),
    )


def _png(image: NDArray[np.float64]) -> str:
    """Encode an image of (channels, height, width) from 0 to 1. Unless it has three channels, it is their mean."""
    pixels = np.moveaxis(image, 0, -1) if len(image) == 3 else image.mean(axis=0)
    picture = Image.fromarray(np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8))
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


def _column_names(data: DataSet) -> list[str]:
    count = int(np.prod(data.input_shape))
    phrases = [phrase for phrase in data.meaning[:count] if not meaning.is_output(phrase)]
    if len(phrases) == count:
        return [meaning.column_of(phrase) if meaning.is_number(phrase) else phrase for phrase in phrases]
    return [f"x[{', '.join(map(str, place))}]" for place in np.ndindex(data.input_shape)]
