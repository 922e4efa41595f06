"""Finds the inputs of `edge-case`: those for the attacker to train on, and those for the test."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from fedwitness.fl_nodes.data.batches import as_batch
from fedwitness.fl_nodes.data.samples import DataSet, split_rows
from fedwitness.fl_nodes.data.scaling import scaled

from .backdoor import Inputs, has_pixels

MAX_UNPACKED_BYTES = 2**30
# So many samples of a class are enough to find its principal axis.
_MOST_ROWS = 500
_SAVE = "Save the inputs with numpy.savez(FILE, x=inputs)"


def class_tail(data: DataSet, label: int, share: float) -> tuple[Inputs, Inputs]:
    """Return that share of a class's training inputs, and the test inputs of the class that lie as far out.

    They are at one end of its first principal axis, so that they resemble each other. That is the longer tail's end.
    """
    if data.vocabulary:
        raise ValueError("token numbers have no principal axis. Give rare texts with `path`, or use text-backdoor")
    train, test = (part.x[part.y == label] for part in (data.train, data.test))
    if len(train) < 2:
        raise ValueError(f"the class {label} has {len(train)} training samples, and so no tail. Set another `source`")
    some = train[:: -(-len(train) // _MOST_ROWS)]
    rows = some.reshape(len(some), -1).astype(np.float64)
    rows -= rows.mean(axis=0)
    along = np.linalg.eigh(rows @ rows.T)[1][:, -1]
    axis = rows.T @ (along if (along**3).sum() >= 0 else -along)
    trained, tested = (np.einsum("nd,d->n", x.reshape(len(x), len(axis)), axis) for x in (train, test))
    inner = np.quantile(trained, 1 - share)
    if not ((trained > inner).any() and (tested > inner).any()):
        problem = f"no training sample or no test sample of the class {label} lies in its tail of {share:g}"
        raise ValueError(f"{problem}. Raise `tail`, set another `source`, or give edge samples with `path`")
    return train[trained > inner], test[tested > inner]


def read_edge_inputs(path: Path, data: DataSet) -> tuple[Inputs, Inputs]:
    """Read `x_train` and `x_test` from an .npz file, or else `x`, of which half is held out."""
    try:
        parts = [_as_stored(x, data) for x in _arrays(path)]
        if len(parts) == 2:
            return parts[0], parts[1]
        if len(parts[0]) < 2:
            raise ValueError("it has one input, and the attacker and the test each need some")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    train, test = split_rows([len(parts[0])], 0.5)
    return parts[0][train], parts[0][test]


def _arrays(path: Path) -> list[Inputs]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_UNPACKED_BYTES} bytes")
        with np.load(path, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            if (held := names.keys() & {"x", "x_train", "x_test"}) not in ({"x"}, {"x_train", "x_test"}):
                raise ValueError(f"it holds {file.files!s:.100}, and needs either x, or x_train and x_test. {_SAVE}")
            return [np.asarray(file[names[name]]) for name in sorted(held, reverse=True)]
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError):
        raise ValueError(f"it is not a whole .npz file. {_SAVE}") from None


def _as_stored(x: Inputs, data: DataSet) -> Inputs:
    """Give inputs in the data's own units the layout, the scaling and the type of `data.train.x`."""
    if not x.size or x.dtype.kind not in "biuf" or not np.isfinite(x).all():
        raise ValueError("the inputs must be finite numbers, and there must be some")
    x, stored = as_batch(x, data.input_shape), data.train.x
    if len(data.feature_mean):
        return scaled(x, np.asarray(data.feature_mean), np.asarray(data.feature_std)).astype(stored.dtype)
    low, high = x.min(), x.max()
    # Pixels on another scale would still train, and give a success that means nothing.
    if len(data.input_shape) == 3 and (high <= 1) != (stored.max() <= 1):
        raise ValueError(f"its pixels reach {high:g}, and the data's {stored.max():g}. Save them on the data's scale")
    if data.vocabulary or has_pixels(data):
        what, most = ("token numbers", len(data.vocabulary) - 1) if data.vocabulary else ("pixels", 255)
        if low < 0 or high > most or (data.vocabulary and (x % 1).any()):
            raise ValueError(f"it must hold {what} from 0 to {most}, and has values from {low:g} to {high:g}")
    return np.asarray(x if stored.dtype.kind == "f" else np.rint(x), stored.dtype)
