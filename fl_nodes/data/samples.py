"""Labelled samples as they are stored, and how a data set turns them into a model's inputs."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedwitness.chaincode.records import Targets

from .scaling import channel_mean_and_deviation, mean_and_deviation, scaled
from .targets import DESCRIPTIONS, MAX_CLASSES, MAX_TOKENS, OBJECTIVES, REGRESSION_HINT, UNSCORED, checked, likely_kind

if TYPE_CHECKING:
    from .tables.held_out import HeldOutRows

_NOT_GIVEN = cast(Targets, None)


class DataError(Exception):
    """The data cannot be read or shared out as asked. `key` is the setting to change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, eq=False)
class Samples:
    """Inputs `x` with their targets `y`. It unpacks as `x, y = samples`.

    `x` holds images as (samples, channels, height, width), sensors as (samples, steps, sensors), rows of features,
    or rows of token numbers. `DataSet.targets` says what `y` holds. `groups` may name each sample's owner.
    """

    x: NDArray[Any]
    y: NDArray[Any]
    groups: NDArray[Any] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.x, np.ndarray) and isinstance(self.y, np.ndarray)):  # Tensors, frames or lists.
            object.__setattr__(self, "x", np.asarray(self.x))
            object.__setattr__(self, "y", np.asarray(self.y))
        if len(self.x) != len(self.y) or (self.groups is not None and len(self.groups) != len(self.y)):
            raise ValueError(f"there are {len(self.x)} inputs, but not as many labels or groups")

    @staticmethod
    def next_token(tokens: ArrayLike, mask: ArrayLike | None = None, groups: ArrayLike | None = None) -> "Samples":
        """Make samples for `next-token` from rows of token numbers: `y` is each row from its second token on.

        `mask` is 0 at padding, as a tokenizer's attention mask is. A place is scored if both its token and the next
        are real. Rows with no such place are left out.
        """
        rows = np.asarray(tokens)
        is_real = np.ones(rows.shape, bool) if mask is None else np.asarray(mask, bool)
        if rows.ndim != 2 or rows.shape[1] < 2 or rows.dtype.kind not in "iu" or is_real.shape != rows.shape:
            raise ValueError("the tokens must be rows of 2 or more whole numbers, and a mask must have their shape")
        y = np.where(is_real[:, :-1] & is_real[:, 1:], rows[:, 1:].astype(np.int64), UNSCORED)
        return Samples(rows[:, :-1], y, None if groups is None else np.asarray(groups)).only((y != UNSCORED).any(1))

    def only(self, rows: NDArray[Any]) -> "Samples":
        """Select these rows, with their groups. Indexing drops the groups."""
        return Samples(self.x[rows], self.y[rows], None if self.groups is None else self.groups[rows])

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | NDArray[Any]) -> "Samples":
        return Samples(self.x[index], self.y[index])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.x, self.y))


@dataclass(frozen=True, eq=False)
class DataSet:
    """Training and test samples, and how they become a model's inputs.

    `targets` says what `y` holds. If it is not given, it is guessed, and a run reads `y` as its objective needs.

    - `classes`: whole numbers from 0, of the shape (samples,).
    - `numbers`: float64 in the label's own units, (samples, outputs). A `y` of (samples,) becomes one column.
    - `labels`: 0 or 1 as float32, (samples, labels).
    - `tokens`: int64 of the shape of `x`, the token that follows each place, or `UNSCORED`.
    """

    train: Samples
    test: Samples
    #: The width of a model's output: the number of classes, numbers, labels or tokens. By default, that of the data.
    classes: int = 0
    #: By which `inputs` standardises `x`: each is one number, or one for each channel.
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    #: If `x` holds token numbers: the tokens, or just how many there are. In the built-in data sets, token 0 is
    #: padding and token 1 any unknown word.
    vocabulary: Sequence[str] = ()
    #: What each feature and each output stands for, where that depends on what the file holds.
    meaning: Sequence[str] = ()
    #: By which `x` has been standardised already: one for each feature of a table, or for each sensor.
    feature_mean: Sequence[float] = ()
    feature_std: Sequence[float] = ()
    #: The classes as a table spells them, and its own marks for a missing value.
    class_names: Sequence[str] = ()
    missing_marks: Sequence[str] = ()
    #: Sentences that say what the reader did to the data, such as filling its gaps.
    notes: Sequence[str] = ()
    targets: Targets = _NOT_GIVEN
    #: Under `numbers`: by which each column of `y` is standardised for training. By default, from the training rows.
    target_mean: Sequence[float] = ()
    target_std: Sequence[float] = ()
    #: For a table: where its test samples are in its files.
    held_out_rows: "HeldOutRows | None" = field(default=None, repr=False, kw_only=True)
    _is_guessed: bool = field(default=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        for name, x in ("training", self.train.x), ("test", self.test.x):
            if not len(self.train) or x.ndim < 2 or x.shape[1:] != self.input_shape:
                raise ValueError(f"the {name} inputs have the shape {x.shape}: none, or not like the others")
            if x.dtype.kind not in "biuf" or (x.dtype.kind == "f" and not np.isfinite(x).all()):
                raise ValueError(f"the {name} inputs must all be finite numbers")
        if isinstance(size := cast(object, self.vocabulary), int | np.integer):
            self._set(vocabulary=self._numbered_tokens(int(size)))
        if self.targets is _NOT_GIVEN:
            kind = likely_kind(self.train.x, self.train.y, self.classes)
            # A given number of classes is no guess.
            self._set(targets=kind, _is_guessed=not (kind == "classes" and self.classes))
        elif self.targets not in DESCRIPTIONS:
            raise ValueError(f"targets must be one of {', '.join(DESCRIPTIONS)}, not {self.targets!r}")
        self._check_targets()
        if self.targets == "numbers":
            self._check_target_scaling()
        elif len(self.target_mean) or len(self.target_std):
            raise ValueError(f'target_mean and target_std go with targets="numbers", not with {self.targets}')

    def with_targets(self, wanted: Targets) -> "DataSet":
        """Return the data with `y` read as that kind of target. Raises `DataError` if it holds another kind."""
        if wanted == self.targets:
            return self
        need = f"the objective needs {DESCRIPTIONS[wanted]}"
        if not self._is_guessed:
            advice = f"Set this to {OBJECTIVES[self.targets]}, or give the DataSet targets={wanted!r}."
            raise DataError("objective", f"{need}, and the data has {DESCRIPTIONS[self.targets]}. {advice}")
        vocabulary = () if self.targets == "tokens" and self.vocabulary[0] == "0" else self.vocabulary
        try:
            return replace(self, targets=wanted, classes=0, vocabulary=vocabulary, target_mean=(), target_std=())
        except ValueError as error:
            hint = f". The data would suit objective: {OBJECTIVES[self.targets]}."
            problem = str(error) if REGRESSION_HINT in str(error) else str(error).rstrip(".") + hint
            raise DataError("objective", f"{need}: {problem}") from None

    def standardised(self) -> "DataSet":
        """Return the data standardised by its training samples, for each feature, sensor or channel."""
        if self.vocabulary or self.train.x.ndim > 4 or not self.is_unscaled:
            raise ValueError("only rows, sensor windows and images that have no scaling yet can be standardised")
        make = {2: table_set, 3: sensor_set, 4: image_set}[self.train.x.ndim]
        made = make(self.train, self.test, self.classes, self.targets)
        return replace(
            self,
            train=Samples(made.train.x, self.train.y, self.train.groups),
            test=Samples(made.test.x, self.test.y, self.test.groups),
            **{name: getattr(made, name) for name in ("mean", "std", "feature_mean", "feature_std")},
        )

    @property
    def is_unscaled(self) -> bool:
        """Whether a model gets `x` as its reader found it."""
        return not len(self.feature_mean) and not np.any(self.mean) and bool(np.all(np.equal(self.std, 1)))

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _numbered_tokens(self, size: int) -> list[str]:
        if not 2 <= size <= MAX_TOKENS:
            raise ValueError(f"a vocabulary must have 2 to {MAX_TOKENS} tokens, not {size}")
        parts = self.train.x, self.test.x
        if any(x.dtype.kind not in "iu" or x.min(initial=0) < 0 or x.max(initial=0) >= size for x in parts):
            raise ValueError(f"the inputs must be tokens of the vocabulary: whole numbers from 0 to {size - 1}")
        return list(map(str, range(size)))

    def _check_targets(self) -> None:
        """Check `y`, give it its standard form, and fill in `classes`."""
        kind = self.targets
        width = self.classes or (len(self.vocabulary) if kind == "tokens" else 0)
        fewest, most = {"classes": (2, MAX_CLASSES), "tokens": (2, MAX_TOKENS)}.get(kind, (1, MAX_CLASSES))
        widths = [width]
        if not width or fewest <= width <= most:
            for name, part, words in ("train", self.train, "training"), ("test", self.test, "test"):
                if not len(part):  # A silo may hold out nothing.
                    self._set(test=Samples(part.x, self.train.y[:0], part.groups))
                    continue
                y, needed = checked(kind, part.x, part.y, width, words)
                width = needed if kind in ("numbers", "labels") else width
                widths.append(needed)
                self._set(**{name: part if y is part.y else Samples(part.x, y, part.groups)})
        if not fewest <= max(widths) <= most:
            raise ValueError(f"there must be {fewest} to {most} {kind}, not {max(widths)}")
        self._set(classes=max(widths))
        if kind == "tokens" and not self.vocabulary:
            self._set(vocabulary=self._numbered_tokens(self.classes))

    def _check_target_scaling(self) -> None:
        mean, std = mean_and_deviation(self.train.y)
        for name, default in ("target_mean", mean), ("target_std", std):
            values = np.ravel(getattr(self, name)).astype(np.float64)
            values = values if len(values) else default
            if len(values) != self.classes or not np.isfinite(values).all() or (default is std and values.min() <= 0):
                raise ValueError(f"{name} must be {self.classes} finite numbers" + " above 0" * (default is std))
            self._set(**{name: values.tolist()})

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    def inputs(self, samples: Samples) -> NDArray[Any]:
        """Return the samples' inputs as a model takes them, in a new array."""
        if self.vocabulary:
            return samples.x.astype(np.int64, order="C")
        inputs = samples.x.astype(np.float32, order="C")
        by_channel = (-1,) + (1,) * (inputs.ndim - 2)
        inputs -= np.asarray(self.mean, np.float32).reshape(by_channel)
        inputs /= np.asarray(self.std, np.float32).reshape(by_channel)
        return inputs

    def digest(self) -> str:
        """Hash the samples. Equal digests mean the same data, however its files were packed."""
        digest = hashlib.sha256()
        for array in *self.train, *self.test:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def image_set(train: Samples, test: Samples, classes: int, targets: Targets = "classes") -> DataSet:
    """Make a data set of images, standardised by each channel's mean and deviation over the training images."""
    means, std = channel_mean_and_deviation(train.x)
    return DataSet(train, test, classes, means.tolist(), std.tolist(), targets=targets)


def table_set(train: Samples, test: Samples, classes: int, targets: Targets = "classes") -> DataSet:
    """Make a data set of rows, each feature standardised by its mean and deviation over the training rows."""
    return _standardised(train, test, classes, targets, train.x)


def sensor_set(train: Samples, test: Samples, classes: int, targets: Targets = "classes") -> DataSet:
    """Make a data set of (steps, sensors) windows, each sensor standardised over all training windows' steps."""
    return _standardised(train, test, classes, targets, train.x.reshape(-1, train.x.shape[-1]))


def _standardised(train: Samples, test: Samples, classes: int, targets: Targets, rows: NDArray[Any]) -> DataSet:
    mean, std = mean_and_deviation(rows)
    train, test = (replace(part, x=scaled(part.x, mean, std)) for part in (train, test))
    scaling: dict[str, Any] = {"feature_mean": mean.ravel().tolist(), "feature_std": std.ravel().tolist()}
    return DataSet(train, test, classes, targets=targets, **scaling)


def split_rows(
    counts: Sequence[int], test_fraction: float, test_samples: int | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Choose the training rows and the test rows of files with these numbers of rows, joined in order.

    `test_samples`, if given, is the number of test rows, whatever the fraction is.

    They are the same for every seed, so that runs can be compared. A test row is one too when its file is read alone,
    so a server that reads all silos' files scores on no row that a silo trains on.
    """
    total = sum(counts)
    wanted = max(test_fraction > 0, round(test_fraction * total)) if test_samples is None else test_samples
    cuts = np.diff(np.rint(np.cumsum([0, *counts]) / max(1, total) * wanted)).astype(int).tolist()
    if test_samples is None:
        cuts = [min(cut, max(1, round(test_fraction * count))) for cut, count in zip(cuts, counts, strict=True)]
    if sum(cuts) >= total:
        key = "data.test_fraction" if test_samples is None else "data.test_samples"
        raise DataError(key, f"holding out {sum(cuts)} of {total} samples leaves none to train on")
    is_test = np.zeros(total, bool)
    for start, count, cut in zip(np.cumsum([0, *counts]), counts, cuts, strict=False):
        is_test[start + np.random.RandomState(0).permutation(count)[:cut]] = True
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def split(samples: Samples, test_fraction: float, test_samples: int | None = None) -> tuple[Samples, Samples]:
    """Split the samples into a training part and a test part."""
    train, test = split_rows([len(samples)], test_fraction, test_samples)
    return samples.only(train), samples.only(test)
