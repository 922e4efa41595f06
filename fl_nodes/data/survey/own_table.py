"""A silo's side of a survey: what it shows of its table, and what it checks before it goes on."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedwitness.chaincode import records

from .. import meaning
from ..meaning import FEWEST_ROWS
from ..notes import some
from ..samples import DataSet, Samples
from ..tables.spelling import folded
from ..targets import OBJECTIVES
from .agreement import Agreement, Objection, plain_spelling
from .statistics import Sums, dithered, sums_of
from .units import ratio_below_agreed, ratio_to_agreed, size_ratio

# Values that spread this much more widely than the agreed deviation would swamp the other inputs.
_WIDEST = 10
_OVERRIDE = "If it is right, list it under units_checked."


class OwnTable:
    """A table as a silo has read it. The statistics are of `train`, and the values of all rows of `data`.

    `labels` and `categorical` name columns, as the silo's config does.
    """

    def __init__(self, data: DataSet, train: Samples, labels: Collection[str], categorical: Collection[str]) -> None:
        self._data = data
        self._train = train
        features, outputs = data.meaning[: len(data.feature_mean)], data.meaning[len(data.feature_mean) :]
        self._places = {phrase: n for n, phrase in enumerate(features)}
        self._labels = list(map(folded, labels))
        #: The role of each column, and the number of rows that have each of its values.
        self._roles: dict[str, records.ColumnRole] = {}
        self._counts: dict[str, dict[str, int]] = {}
        categories = {name: _values_of(meaning.category(name, ""), features) for name in map(folded, categorical)}
        taken = {meaning.category(name, value) for name, values in categories.items() for value in values}
        for phrase in (phrase for phrase in features if phrase not in taken):
            if (name := meaning.whole_column_of(phrase)) not in categories:
                self._roles[name] = "number"
        for name, values in categories.items():
            self._roles[name] = "category"
            self._counts[name] = {value: self._rows_with(meaning.category(name, value)) for value in values}
        self._add_labels(outputs)

    def require_fit(self, survey: records.Survey) -> None:
        """Raise `Objection` unless the table is as the server's config says."""
        if survey.targets != self._data.targets:
            named = OBJECTIVES.get(survey.targets)
            problem = f"the task's is {named}. Name it here." if named else "the task does not say what it predicts"
            raise Objection("objective", None, "objective", problem)
        categorical = [name for name, role in self._roles.items() if role == "category"]
        for key, own, wanted in ("label", self._labels, survey.label), ("categorical", categorical, survey.categorical):
            for name in sorted(set(own) ^ set(own if wanted is None else wanted)):
                problem = f"the server's config has {wanted} here, and this one {own}. They must be the same."
                raise Objection("columns", name, f"data.{key}", problem)
        for name in (name for name in survey.ignore if name in self._roles):
            raise Objection("columns", name, "data.ignore", f"the server's config ignores {name!r}. List it here too.")
        for name, listed in survey.values.items():
            if name not in self._counts:
                problem = f"the server's config lists the values of {name!r}, which is not the label or a category here"
                raise Objection("columns", name, "data.categorical", problem)
            for value in self._others(name, listed):
                problem = f"the column {name!r} has {value!r:.60}, and the server's config lists only {some(listed)}"
                raise Objection("values", name, "data", f"{problem}. Copy its data.values and data.relabel to here.")
        for name in self._counts.keys() & self._labels:
            for value in (value for value in survey.relabelled if self._counts[name].get(value)):
                problem = f"the server's config renames the label {plain_spelling(value)!r:.60}, and this one does not"
                raise Objection("values", name, "data.relabel", f"{problem}. Copy that key to here.")

    def description(self, survey: records.Survey) -> dict[str, Any]:
        """Return the fields of the silo's description. It has no values of a column that the server has listed."""
        columns, spellings = [], {}
        # A reader puts a column with no value last. Here one with a few goes there too, so that both look the same.
        scarce = {name for name, role in self._roles.items() if role == "number" and not self.sums[name].weight}
        for name in (*(name for name in self._roles if name not in scarce), *sorted(scarce)):
            role = self._roles[name]
            counts = {} if name in survey.values else self._counts.get(name, {})
            values = [value for value, count in counts.items() if count >= FEWEST_ROWS]
            has_gaps = self._rows_with(meaning.gap(name)) >= FEWEST_ROWS
            columns.append({"name": name, "role": role, "values": values, "has_gaps": has_gaps})
            if role == "classes":
                written = dict(zip(self._counts[name], self._data.class_names, strict=True))
                spellings = {value: written[value] for value in values if written[value] != plain_spelling(value)}
        return {"columns": columns, "spellings": spellings, "missing_marks": list(self._data.missing_marks)}

    @cached_property
    def sums(self) -> dict[str, Sums]:
        """The silo's part of the sums, for each column of numbers."""
        return dithered({name: sums_of(known, len(self._train) - len(known)) for name, known in self._numbers()})

    def require_known_values(self, agreement: Agreement) -> None:
        """Raise `Objection` if the model would lack one of this silo's classes or tags, or most rows' category."""
        for name in (name for name in self._labels if name in self._counts):
            advice = f"Ask the server's operator to list all of {name!r} under data.values, or merge some by relabel."
            if rare := self._others(name, agreement.values(name)):
                problem = f"no silo has {FEWEST_ROWS} rows of {name} = {some(list(map(plain_spelling, rare)))}"
                raise Objection("rare-class", name, "data", f"{problem}, so none has named it. {advice}")
            if len(agreement.values(name)) < 2:
                raise Objection("rare-class", name, "data", f"the silos have only one value of {name!r}. {advice}")
        for name in (name for name, role in self._roles.items() if role == "category"):
            counts = self._counts[name]
            lost = sum(counts[value] for value in self._others(name, set(agreement.values(name))))
            if 2 * lost > len(self._data.train) + len(self._data.test):
                problem = f"most rows have a value of {name!r} that no silo has {FEWEST_ROWS} times, so none is named"
                advice = "Ask the server's operator to list them all under data.values, or to ignore the column."
                raise Objection("values", name, "data", f"{problem}. {advice}")

    def compare_units(self, totals: Mapping[str, Sums], checked: Collection[str]) -> list[str]:
        """Raise `Objection` for a column that seems to have another unit than elsewhere. Return notes on the rest.

        The operator vouches for the columns in `checked`.
        """
        notes, objections, vouched = [], [], set(map(folded, checked))
        for name, known in self._numbers():
            own, total = self.sums[name], totals[name]
            others, deviation = total - own, (total.weight and total.deviation) or 1.0
            if not total.weight and 2 * len(known) > len(self._train):
                problem = f"no silo has {FEWEST_ROWS} training rows with a value of {name!r}, so it can have no scale"
                raise Objection("scale", name, "data", f"{problem}. The tables are too small for a survey.")
            if name in vouched or not len(known) or not others.could_be_of(records.MAX_SUMMED):
                continue
            if ratio := size_ratio(own, others):
                doubt = " Only one other silo has it, so either may be wrong." * (others.varying == 1)
                objections.append(_other_unit(name, own.size, ratio, doubt))
            elif total.weight and known.std() > _WIDEST * deviation:
                objections.append(_too_wide(name, known, deviation))
            is_constant = own.weight and not own.deviation
            if is_constant and others.varying and abs(own.mean - others.mean) > others.deviation:
                notes.append(
                    f"The column {name} is {own.mean:g} in all or nearly all rows here, and has the mean "
                    f"{others.mean:.4g} at the other silos. Check that this does not stand for a missing value."
                )
        _raise_first(objections)
        return notes

    def compare_with(self, encoding: records.Encoding, checked: Collection[str], *, was_surveyed: bool) -> None:
        """Like `compare_units`, with only a task's encoding to go by.

        A silo that `was_surveyed` may lie far below the mean, if another has vouched for far larger values.
        """
        count, vouched, objections = len(encoding.feature_mean), set(map(folded, checked)), []
        scaling = zip(
            encoding.feature_mean + encoding.target_mean, encoding.feature_std + encoding.target_std, strict=True
        )
        agreed = dict(zip(encoding.meaning[: count + encoding.classes], scaling, strict=False))
        for name, known in self._numbers():
            phrase = meaning.shortened((meaning.target if name in self._labels else meaning.number)(name))
            if name not in vouched and len(known) and phrase in agreed:
                own, (mean, deviation) = self.sums[name], agreed[phrase]
                below = None if was_surveyed else ratio_below_agreed(own, mean)
                if ratio := ratio_to_agreed(own, mean, deviation) or below:
                    objections.append(_other_unit(name, own.size, ratio))
                elif known.std() > _WIDEST * deviation:
                    objections.append(_too_wide(name, known, deviation))
        _raise_first(objections)

    def _add_labels(self, outputs: Collection[str]) -> None:
        data, first = self._data, self._labels[0]
        y = np.concatenate([data.train.y, data.test.y])
        if data.targets == "classes":
            values, counts = _values_of(meaning.class_(first, ""), outputs), np.bincount(y, minlength=data.classes)
            self._roles[first] = "classes"
        elif values := _values_of(meaning.tag(first, ""), outputs):
            self._roles[first], counts = "tags", np.count_nonzero(y, axis=0)
        else:
            self._roles |= dict.fromkeys(self._labels, "target" if data.targets == "numbers" else "label")
            return
        self._counts[first] = dict(zip(values, counts.tolist(), strict=True))

    def _others(self, column: str, known: Collection[str]) -> list[str]:
        return [value for value, count in self._counts[column].items() if count and value not in known]

    def _feature(self, samples: Samples, phrase: str) -> NDArray[np.float64]:
        """Return a feature without the silo's own scaling, or zeros if the table has no such feature."""
        if (n := self._places.get(phrase)) is None:
            return np.zeros(len(samples))
        mean, std = self._data.feature_mean[n], self._data.feature_std[n]
        offsets = samples.x[:, n].astype(np.float64) * std
        # The errors of single precision follow from the exact mean, and would give that away. They also spoil a 0.
        decimals = 5 - np.floor(np.log10(np.maximum(np.abs(offsets), max(abs(mean) * 1e-7, 1e-200))))
        up, down = 10 ** np.maximum(decimals, 0), 10 ** np.maximum(-decimals, 0)
        rounded: NDArray[np.float64] = np.rint((offsets + mean) * up / down) * down / up
        return rounded

    def _rows_with(self, phrase: str) -> int:
        return sum(int(np.count_nonzero(self._feature(p, phrase) > 0.5)) for p in (self._data.train, self._data.test))

    def _numbers(self) -> Iterator[tuple[str, NDArray[np.float64]]]:
        """Yield each column of numbers, with its known values in the training rows."""
        for name, role in self._roles.items():
            if role == "target":
                yield name, self._train.y[:, self._labels.index(name)]
            elif role == "number":
                is_known = self._feature(self._train, meaning.gap(name)) < 0.5
                yield name, self._feature(self._train, meaning.number(name))[is_known]


def _other_unit(column: str, size: float, ratio: float, doubt: str = "") -> Objection:
    problem = (
        f"the column {column!r} seems to be in another unit than at the other silos: "
        f"a typical value is about {size:.3g} here, and {size / ratio:.3g} there"
    )
    return Objection("units", column, "data", f"{problem}.{doubt} Convert the column. {_OVERRIDE}")


def _too_wide(column: str, known: NDArray[np.float64], deviation: float) -> Objection:
    problem = (
        f"the column {column!r} runs from {known.min():g} to {known.max():g}, and the silos' deviation, "
        f"which leaves out rare extremes, is only {deviation:.3g}. Such values would swamp the model"
    )
    advice = "List a code for no value under data.missing, or ignore the column in every config."
    return Objection("scale", column, "data", f"{problem}. {advice} {_OVERRIDE}")


def _raise_first(objections: Sequence[Objection]) -> None:
    """Raise the first, and name the others' columns too, so that each need not cost a survey of its own."""
    for first in objections[:1]:
        columns = ", ".join(repr(other.column) for other in objections[1:])
        more = f" Check these columns too: {columns}." if columns else ""
        raise Objection(first.reason, first.column, first.key, f"{first}{more}")


def _values_of(prefix: str, phrases: Collection[str]) -> list[str]:
    return [phrase.removeprefix(prefix) for phrase in phrases if phrase.startswith(prefix)]
