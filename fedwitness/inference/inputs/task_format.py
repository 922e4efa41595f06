"""What is known of a task's data: how its inputs are encoded, and how its classes are spelled."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data import meaning
from fedwitness.fl_nodes.data.samples import DataSet
from fedwitness.fl_nodes.data.sets.image_folder import ImageFolder
from fedwitness.fl_nodes.data.sets.table import Csv
from fedwitness.fl_nodes.data.tables.class_labels import Label, class_labels, class_of
from fedwitness.fl_nodes.data.tables.spelling import MissingMarks, folded

from ...errors import InputError, at
from ...plugins.experiments import DATA
from ...runs.results import first_few
from ...scenarios.schema import Data
from .columns import Columns

_MARK = "a missing value is written "


@dataclass(frozen=True)
class TaskFormat:
    """The ledger's `model` and `encoding`. The run's data `settings` and its `data` may be at hand too.

    `overrides` are keys of `data` that say how the user's files differ. It is None for a command with no `--set`.
    """

    model: records.ModelSpec
    encoding: records.Encoding
    settings: Data | None = None
    data: DataSet | None = None
    targets: records.Targets = "classes"
    overrides: Mapping[str, Any] | None = None

    def advice(self, on_set: str) -> str:
        """Return advice that names `--set`, if the command has that option."""
        return on_set * (self.overrides is not None)

    @property
    def reader(self) -> str | None:
        """The name of the run's data set, if its settings are at hand."""
        return self.settings.name if self.settings and not self.settings.shaper else None

    @cached_property
    def table(self) -> Csv:
        """How to read a table."""
        if self.reader == "dbpedia":
            return Csv(columns=("label", "title", "text"))
        with at("data"):
            return DATA.build(Data.check(self._reading("csv", without="size")), Csv)  # type: ignore[no-any-return]

    @cached_property
    def picture_size(self) -> int | None:
        """The side to which pictures are resized."""
        size = self._reading("image-folder").get("size")
        with at("data"):
            return DATA.build(Data.check({"name": "image-folder", "size": size}), ImageFolder).size  # type: ignore[no-any-return]

    def _reading(self, reader: str, without: str = "") -> dict[str, Any]:
        declared = self.model.reading.model_dump() if self.model.reading else {}
        keys = (self.settings.parameters if self.settings and self.reader == reader else declared) | {"name": reader}
        return {key: value for key, value in (keys | dict(self.overrides or {})).items() if key != without}

    @cached_property
    def missing(self) -> MissingMarks:
        remarks = self.encoding.meaning[len(self.encoding.feature_mean) :]
        marks = (phrase.removeprefix(_MARK) for phrase in remarks if phrase.startswith(_MARK))
        return MissingMarks([*marks, *self.table.missing])

    @cached_property
    def columns(self) -> Columns | None:
        """The columns of the task's table, or None if its inputs have no names."""
        encoding, count = self.encoding, len(self.encoding.feature_mean)
        is_named = count and self.input_shape == (count,) and len(encoding.meaning) >= count + encoding.classes
        return Columns(encoding.meaning[:count], encoding.feature_mean) if is_named else None

    @property
    def has_rare_categories(self) -> bool:
        """Whether the silos trained on categories that have no feature."""
        return meaning.RARE_CATEGORIES in self.encoding.meaning

    @cached_property
    def _outputs(self) -> list[str]:
        """The outputs' phrases without their first two words, such as `num = 1.0`. It is empty if there are none."""
        phrases = list(filter(meaning.is_output, self.encoding.meaning))[-self.encoding.classes :]
        return [phrase.split(" ", 2)[2] for phrase in phrases] if len(phrases) == self.encoding.classes else []

    @cached_property
    def has_tags(self) -> bool:
        """Whether one column lists a row's labels."""
        return self.targets == "labels" and any(map(meaning.is_tag, self.encoding.meaning))

    @cached_property
    def label_columns(self) -> list[str]:
        """The names of a table's columns with the right answers."""
        if self.columns and "label" in self._reading("csv"):  # The ledger shortens a long name.
            label = self.table.label
            return list(map(folded, [label] if isinstance(label, str) else label))
        if self.targets == "classes" or self.has_tags:
            return [output.partition(" = ")[0] for output in self._outputs[:1]]
        return self._outputs

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.model.input_shape)

    @cached_property
    def labels(self) -> list[str]:
        """Each class, tag or label column as the data spells it."""
        is_by_column = self.targets in ("numbers", "labels") and not self.has_tags
        return self._outputs if is_by_column and self._outputs else class_labels(self.encoding)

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
