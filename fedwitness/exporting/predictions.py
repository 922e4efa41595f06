"""What `predict` returns, and its CSV file."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.fl_nodes.data.tables.arrow import pa, pc

from ..errors import InputError
from ..inference.inputs.task_format import TaskFormat
from ..runs.folder import PathLike, replacing
from ..runs.spreadsheets import as_plain_text

_CELLS_AT_ONCE = 2**18
# A spreadsheet takes a signed number, or a sign alone, for no formula. Such labels keep their spelling.
_HARMLESS = re.compile(r"[-+](\d+([.,]\d+)?)?")
_PREDICTION = "prediction"


@dataclass(frozen=True, eq=False)
class PredictionResult:
    """A model's answers, one for each input and in their order."""

    #: The labels as the data spelled them. Under regression, numbers: (inputs,), or (inputs, outputs) for several.
    #: Under multi-label, the names of the predicted labels in one text.
    predictions: NDArray[Any]
    #: (inputs, outputs), or None under regression.
    probabilities: NDArray[np.float32] | None
    #: The name of each class, label or number.
    outputs: list[str]
    #: Each input's file, if they come from pictures or from several files.
    files: list[str]
    #: Over the `labelled` inputs. A metric is None where it is undefined, as AUC is for one class.
    metrics: dict[str, float | None]
    labelled: int
    #: The class that f1, sensitivity and specificity are about, if there are two.
    positive: str | None
    notes: list[str]

    def __len__(self) -> int:
        return len(self.predictions)

    def __repr__(self) -> str:
        return f"<PredictionResult of {len(self)} inputs, with the metrics {self.metrics}>"

    @property
    def columns(self) -> dict[str, NDArray[Any]]:
        """The columns of the CSV file, as `pandas.DataFrame` takes them."""
        columns = {"file": np.array(self.files, object)} if self.files else {}
        if self.predictions.ndim == 1:
            columns[_PREDICTION] = self.predictions
        else:
            columns |= {f"{_PREDICTION}_{name}": self.predictions[:, n] for n, name in enumerate(self.outputs)}
        if self.probabilities is not None:
            columns |= {f"probability_{name}": self.probabilities[:, n] for n, name in enumerate(self.outputs)}
        return columns

    def as_json(self) -> dict[str, Any]:
        """Return what `fedwitness predict --json` prints."""
        return {"rows": len(self)} | {key: vars(self)[key] for key in ("labelled", "metrics", "positive", "notes")}

    def write_csv(self, path: PathLike) -> None:
        """Write the `columns`. A text that a spreadsheet would take for a formula gets an apostrophe before it."""
        columns, path = self.columns, Path(path).expanduser()
        size = 1 + _CELLS_AT_ONCE // len(columns)
        try:
            with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.write(",".join(map(_cell, columns)) + "\n")
                for start in range(0, len(self), size):
                    cells = (_cells(values[start : start + size]) for values in columns.values())
                    file.write("\n".join(pc.binary_join_element_wise(*cells, ",").to_pylist()) + "\n")
        except OSError as error:
            raise InputError(f"--out: cannot write {path}: {error.strerror}") from None


def answers_of(values: NDArray[Any], task: TaskFormat) -> NDArray[Any]:
    """Turn a model's logits or numbers into `predictions`."""
    names = np.array(task.labels, object)
    if task.targets == "numbers":
        return values[:, 0] if len(names) == 1 else values
    if task.targets == "classes":
        return np.asarray(names[values.argmax(axis=1)])
    kinds, places = np.unique(values > 0, axis=0, return_inverse=True)
    return np.array([(task.table.separator or ";").join(names[kind]) for kind in kinds], object)[places.ravel()]


def require_usable_out(out: Path, sources: Sequence[PathLike]) -> None:
    """Raise `InputError` unless `out` can be written with no loss: it is new, or holds earlier predictions."""
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--out: cannot write {out}. Name a .csv file, in a folder that exists.")
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f"--out: {out} is not a plain file")
    with out.open("rb") as file:
        start = file.read(len(f"file,{_PREDICTION}") + 2).replace(b'"', b"").removeprefix(b"file,")
    is_input = any((path := Path(source).expanduser()).exists() and path.samefile(out) for source in sources)
    if is_input or (start and not start.startswith(_PREDICTION.encode())):
        raise InputError(f"--out: {out} is {'an input' if is_input else 'no file of predictions'}. Name a new file.")


def _cells(values: NDArray[Any]) -> Any:
    if values.dtype != object:
        return pa.array(values).cast(pa.string())
    texts = values.tolist()
    return pa.array(map({text: _cell(text) for text in set(texts)}.__getitem__, texts), pa.string())


def _cell(text: str) -> str:
    text = text.encode(errors="replace").decode()  # A file's name may be in no encoding.
    csv.writer(line := io.StringIO()).writerow([text if _HARMLESS.fullmatch(text) else as_plain_text(text)])
    return line.getvalue().removesuffix("\r\n")
