"""Keeps weights that are needed only now and then, such as a task's first model, without filling the memory."""

import mmap
import tempfile
import weakref

import numpy as np

from fedwitness.fl_nodes.file_format import bytes_of
from fedwitness.fl_nodes.weights import Weights

from ..errors import FedwitnessError

_MOST_IN_MEMORY = 2**26


class KeptWeights:
    """Holds small weights as they are, and large ones in a temporary file with no name, which forks inherit."""

    def __init__(self, weights: Weights) -> None:
        size = sum(values.nbytes for values in weights.values())
        self._weights = weights if size <= _MOST_IN_MEMORY else None
        if self._weights is not None:
            return
        self._places = {}
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            with open(self._file.fileno(), "wb", closefd=False) as file:
                for name, values in weights.items():
                    self._places[name] = values.shape, values.dtype, file.tell()
                    file.write(bytes_of(values))
                    file.write(bytes(-values.nbytes % 8))  # Aligns the next array.
        except OSError as error:
            problem = f"the model's {size:,} bytes could not be kept in a temporary file: {error.strerror}"
            raise FedwitnessError(f"{problem}. Set TMPDIR to a folder with room for them.") from None

    def read(self) -> Weights:
        """Return the weights, which must not be changed. Large ones are in memory only while they are in use."""
        if self._weights is not None:
            return self._weights
        content = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return {name: np.ndarray(shape, dtype, content, start) for name, (shape, dtype, start) in self._places.items()}
