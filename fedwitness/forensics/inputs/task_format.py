"""What is known of a task's data: how its inputs are encoded, and how its classes are spelled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.data.tables.class_labels import Label, class_labels, class_of

from ...errors import InputError
from ...runs.results import first_few
from ...scenarios.schema import Data


@dataclass(frozen=True)
class TaskFormat:
    """The ledger's `model` and `encoding`. The run's data `settings` and its `data` may be at hand too."""

    model: records.ModelSpec
    encoding: records.Encoding
    settings: Data | None = None
    data: DataSet | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.model.input_shape)

    @cached_property
    def labels(self) -> list[str]:
        """Each class as the data spells it."""
        return class_labels(self.encoding)

    @property
    def is_text(self) -> bool:
        return bool(self.data and self.data.vocabulary) or any(map(meaning.is_vocabulary, self.encoding.meaning))

    @property
    def vocabulary_size(self) -> int:
        """The number of tokens, or 0. Without the data, it is the number of rows of the model's first matrix."""
        if self.data or not self.is_text:
            return len(self.data.vocabulary) if self.data else 0
        tensors = (*(self.model.frozen.tensors if self.model.frozen else ()), *self.model.tensors)
        return next((tensor.shape[0] for tensor in tensors if len(tensor.shape) == 2), 0)

    def class_number(self, label: Label) -> int:
        """Return the class with this label. Raises `InputError` if there is none."""
        if (number := class_of(label, self.encoding)) is None:
            raise InputError(f"the task has no class {label!r:.60}. Its classes are {first_few(self.labels, 10)}.")
        return number

    def scaled(self, raw: NDArray[Any]) -> NDArray[np.float32]:
        """Standardise inputs that are in the units of the training data, as the task's model takes them."""
        if self.encoding.feature_mean:
            rows = raw.reshape(-1, len(self.encoding.feature_mean))
            raw = ((rows - self.encoding.feature_mean) / self.encoding.feature_std).reshape(raw.shape)
        by_channel = (-1,) + (1,) * (raw.ndim - 2)
        mean, std = (
            np.asarray(v, np.float32).reshape(by_channel) for v in (self.model.input_mean, self.model.input_std)
        )
        with np.errstate(over="ignore"):
            inputs: NDArray[np.float32] = (raw.astype(np.float32, order="C") - mean) / std
        if not np.isfinite(inputs).all():
            raise InputError("the inputs must all be finite numbers, in single precision")
        return inputs
