from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedwitness.fl_nodes.data.samples import DataError, DataSet, Samples
from fedwitness.fl_nodes.data.sets.pictures import decoded

from ..base import MeasureContext, NodeContext
from .backdoor import BackdoorAttack, Inputs, require_pixels


@dataclass(frozen=True)
class Blended(BackdoorAttack):
    """A backdoor whose trigger is a faint pattern over the whole image, mixed in with the weight `opacity`.

    The pattern is the picture at `path`, resized to the images, or else fixed uniform noise. This is the paper's
    blended injection, with the same opacity in training and in the test.

    Source: Chen et al., "Targeted Backdoor Attacks on Deep Learning Systems Using Data Poisoning", 2017.
    """

    opacity: Annotated[float, Field(gt=0, le=1)] = 0.2
    path: Path | None = None

    def check(self, data: DataSet) -> None:
        super().check(data)
        require_pixels(data)
        self.pattern(*data.input_shape)

    def pattern(self, channels: int, height: int, width: int) -> NDArray[np.uint8]:
        if self.path is None:  # NumPy never changes this generator's stream, so the trigger is the same everywhere.
            return np.random.RandomState(0).randint(256, size=(channels, height, width)).astype(np.uint8)
        if channels not in (1, 3):
            raise ValueError(f"a picture has 1 or 3 channels, and the images have {channels}. Remove `path`")
        from PIL import Image

        try:
            (pixels,) = decoded([Path(self.path)], None)
        except DataError as error:  # It blames the data's path.
            raise ValueError(str(error)) from None
        picture = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
        fitted = picture.convert("L" if channels == 1 else "RGB").resize((width, height))
        return np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1)

    def blended(self, x: Inputs) -> Inputs:
        mixed = np.multiply(x, 1 - self.opacity, dtype=np.float32)
        mixed += self.opacity * self.pattern(*x.shape[1:])
        return np.asarray(np.rint(mixed, out=mixed), np.uint8)

    def triggered(self, x: Inputs, context: MeasureContext) -> Inputs:
        return self.blended(x)

    def attack_data(self, samples: Samples, context: NodeContext) -> Samples:
        return self.poisoned_by(samples, self.blended, context.rng)
