"""Random changes to a batch of training inputs, and the texts by which a record names them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter

from ..data.samples import DataSet

Batch = NDArray[Any]
# (standardised inputs with the channels first, their data set, a generator) -> the inputs to train on.
# It may also have a method `check(data)`, which raises ValueError for data that it does not fit.
Augmentation = Callable[[Batch, DataSet, np.random.Generator], Batch]


class _OnImages:
    def check(self, data: DataSet) -> None:
        if len(data.input_shape) != 3 or data.vocabulary:
            raise ValueError(f"it takes images, and this data has the shape {data.input_shape}")


@dataclass(frozen=True)
class Flip(_OnImages):
    """Mirror each image from left to right, with a chance of one half."""

    def __call__(self, inputs: Batch, data: DataSet, rng: np.random.Generator) -> Batch:
        return np.where(rng.random((len(inputs), 1, 1, 1)) < 0.5, inputs[..., ::-1], inputs)


@dataclass(frozen=True)
class Crop(_OnImages):
    """Pad each image with `padding` black pixels on every side, and cut out a random part of its original size."""

    padding: Annotated[int, Field(ge=1)] = 4

    def check(self, data: DataSet) -> None:
        super().check(data)
        _require_below_side("padding", self.padding, data)

    def __call__(self, inputs: Batch, data: DataSet, rng: np.random.Generator) -> Batch:
        down, right = rng.integers(-self.padding, self.padding + 1, (2, len(inputs), 1, 1))
        rows, columns = np.indices(inputs.shape[2:])
        return _pixels_at(inputs, rows + down, columns + right, data)


@dataclass(frozen=True)
class Rotate(_OnImages):
    """Turn each image about its centre by up to `degrees` either way. Takes the nearest pixel, or black."""

    degrees: Annotated[float, Field(gt=0, le=180)] = 15.0

    def __call__(self, inputs: Batch, data: DataSet, rng: np.random.Generator) -> Batch:
        angles = np.radians(rng.uniform(-self.degrees, self.degrees, (len(inputs), 1, 1)))
        centre = (np.reshape(inputs.shape[2:], (2, 1, 1)) - 1) / 2
        down, right = np.indices(inputs.shape[2:]) - centre
        rows = centre[0] + down * np.cos(angles) - right * np.sin(angles)
        columns = centre[1] + down * np.sin(angles) + right * np.cos(angles)
        return _pixels_at(inputs, np.rint(rows).astype(int), np.rint(columns).astype(int), data)


@dataclass(frozen=True)
class Cutout(_OnImages):
    """Set a square of `size` pixels a side in each image to 0, after standardising. It may reach over the edge.

    Source: DeVries and Taylor, "Improved Regularization of Convolutional Neural Networks with Cutout", 2017.
    """

    size: Annotated[int, Field(ge=1)] = 8

    def check(self, data: DataSet) -> None:
        super().check(data)
        _require_below_side("size", self.size, data)

    def __call__(self, inputs: Batch, data: DataSet, rng: np.random.Generator) -> Batch:
        is_inside = np.ones((len(inputs), 1, *inputs.shape[2:]), bool)
        for side, places in zip(inputs.shape[2:], np.indices(inputs.shape[2:]), strict=True):
            first = rng.integers(side, size=(len(inputs), 1, 1, 1)) - self.size // 2
            is_inside &= (first <= places) & (places < first + self.size)
        return np.where(is_inside, 0, inputs)


@dataclass(frozen=True)
class Noise:
    """Add Gaussian noise with the deviation `std` to each standardised value."""

    std: Annotated[float, Field(gt=0, le=1e6)] = 0.1

    def check(self, data: DataSet) -> None:
        if data.vocabulary:
            raise ValueError("it takes images or features, and this data is text")

    def __call__(self, inputs: Batch, data: DataSet, rng: np.random.Generator) -> Batch:
        return np.asarray(inputs + self.std * rng.standard_normal(inputs.shape, np.float32))


AUGMENTATIONS: dict[str, Any] = {"flip": Flip, "crop": Crop, "rotate": Rotate, "cutout": Cutout, "noise": Noise}


def as_text(name: str, parameters: Mapping[str, Any]) -> str:
    """Write an augmentation as a record holds it: `flip`, or `crop(padding=4)`."""
    listed = ", ".join(f"{key}={json.dumps(value)}" for key, value in sorted(parameters.items()))
    return f"{name}({listed})" if listed else name


def from_text(text: str) -> Augmentation:
    """Build the built-in augmentation that `as_text` wrote. A record never makes a node load other code."""
    name, _, listed = text.removesuffix(")").partition("(")
    if name not in AUGMENTATIONS:
        raise ValueError(f"it is none of {', '.join(AUGMENTATIONS)}, and this node does not have its code")
    pairs = (pair.partition("=") for pair in listed.split(", ") if pair)
    parameters = {key: json.loads(value) for key, _, value in pairs}
    if unknown := parameters.keys() - {field.name for field in fields(AUGMENTATIONS[name])}:
        raise ValueError(f"it has no parameter {min(unknown)!r}")
    built: Augmentation = TypeAdapter(AUGMENTATIONS[name]).validate_python(parameters)
    return built


class Augmenter:
    """Applies the augmentations that `texts` name, in order. `own` holds users' own, by their texts.

    Raises ValueError, with the augmentation's name, if one is unknown, does not fit the data or fails.
    """

    def __init__(self, texts: Sequence[str], data: DataSet, own: Mapping[str, Augmentation]) -> None:
        self._data = data
        self._steps: list[tuple[str, Augmentation]] = []
        for text in texts:
            try:
                augmentation = own[text] if text in own else from_text(text)
                getattr(augmentation, "check", lambda _: None)(data)
            except ValueError as error:
                raise ValueError(f"the augmentation {text} cannot be used: {error}") from error
            self._steps.append((text, augmentation))

    def __call__(self, inputs: Batch, rng: np.random.Generator) -> Batch:
        for text, augmentation in self._steps:
            try:
                changed = np.ascontiguousarray(augmentation(inputs, self._data, rng), inputs.dtype)
            except Exception as error:
                raise ValueError(f"the augmentation {text} failed: {type(error).__name__}: {error}") from error
            if changed.shape != inputs.shape:
                raise ValueError(f"the augmentation {text} changed the shape {inputs.shape} to {changed.shape}")
            inputs = changed
        return inputs


def _require_below_side(name: str, pixels: int, data: DataSet) -> None:
    if pixels >= (side := min(data.input_shape[1:])):
        raise ValueError(f"{name} must be less than the images' side of {side} pixels, not {pixels}")


def _pixels_at(inputs: Batch, rows: Batch, columns: Batch, data: DataSet) -> Batch:
    """Look up a pixel for each (image, row, column). Those outside the image are black."""
    count, channels, height, width = inputs.shape
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    places = np.where(is_inside, rows * width + columns, 0).reshape(count, 1, -1)
    pixels = np.take_along_axis(inputs.reshape(count, channels, -1), places, axis=2).reshape(inputs.shape)
    black = -np.asarray(data.mean, np.float32) / np.asarray(data.std, np.float32)
    return np.where(is_inside[:, None], pixels, black.reshape(-1, 1, 1))
