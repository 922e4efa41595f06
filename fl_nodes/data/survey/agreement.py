"""Computes a survey's result from its records. The server, the silos and the audit all run this."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from fedwitness.chaincode import records

from ...algorithms.secure import small_sums
from .. import meaning
from ..encoding import remarks
from ..notes import some
from ..tables.spelling import as_text, folded, read_number
from .statistics import SUMS_PER_COLUMN, WIDTH, Sums, by_column

ROLE_NAMES: dict[records.ColumnRole, str] = {
    "number": "a number",
    "category": "a category",
    "classes": "the label",
    "target": "a label",
    "label": "a label",
    "tags": "the label's tags",
}


class Objection(Exception):
    """A silo cannot go on. The `reason` and the `column` go on the ledger, and the message only to its operator."""

    def __init__(self, reason: records.ObjectionReason, column: str | None, key: str, message: str) -> None:
        super().__init__(message)
        self.reason: records.ObjectionReason = reason
        self.column = column
        self.key = key


class NoResult(Exception):
    """The survey's records give no encoding, which cannot happen if every silo is honest."""


class Agreement:
    """What follows from the descriptions of all of a survey's silos, by name."""

    def __init__(self, survey: records.Survey, descriptions: Mapping[str, records.SurveyDescription]) -> None:
        self._survey = survey
        self._descriptions = {silo: descriptions[silo] for silo in survey.silos}
        self._tables = {silo: {c.name: c for c in own.columns} for silo, own in self._descriptions.items()}
        self._columns = next(iter(self._descriptions.values())).columns

    @cached_property
    def misfits(self) -> dict[str, Objection]:
        """The silos whose tables do not fit the others'. Where no side has a majority, that is both sides."""
        return self._other_layouts() or dict(found for column in self._columns for found in self._other_values(column))

    @property
    def summed(self) -> list[str]:
        """The columns of the masked vectors, in order."""
        return [column.name for column in self._columns if column.role in ("number", "target")]

    def values(self, column: str) -> list[str]:
        """Return a column's categories, classes or tags, in the order of a table that held all the rows."""
        found = self._survey.values.get(column) or {v for table in self._tables.values() for v in table[column].values}
        are_numbers = all(str(read_number(value, ".")) == value for value in found)
        return sorted(sorted(found), key=float) if are_numbers else sorted(found)

    def totals(self, sums: Mapping[str, records.SurveySums]) -> dict[str, Sums]:
        """Add up the silos' masked vectors, and return the sums by column."""
        if self.misfits:
            raise NoResult(f"the tables of {some(list(self.misfits))} do not fit the others")
        length = SUMS_PER_COLUMN * len(self.summed)
        try:
            numbers = small_sums.total((sums[silo].masked for silo in self._tables), WIDTH, length)
        except ValueError as error:
            raise NoResult(str(error)) from None
        totals = dict(zip(self.summed, by_column(numbers), strict=True))
        for name in (name for name, total in totals.items() if not total.could_be_of(len(self._tables))):
            raise NoResult(f"no tables have such sums as those of {name!r:.80}")
        return totals

    def encoding(self, totals: Mapping[str, Sums]) -> records.Encoding:
        """Return the result. Categories and marks for gaps stay 0 or 1, since their means would be counts."""
        numbers = [column.name for column in self._columns if column.role == "number"]
        scaled = [name for name in numbers if totals[name].weight]
        features = [*map(meaning.number, scaled)]
        features += [meaning.gap(name) for name in numbers if self._has_gaps(name) or not totals[name].weight]
        for name in (column.name for column in self._columns if column.role == "category"):
            features += [meaning.category(name, value) for value in self.values(name)]
            features += [meaning.gap(name)] * (self._has_gaps(name) or not self.values(name))
        outputs = [phrase for column in self._columns for phrase in self._outputs(column)]
        targets = [totals[column.name] for column in self._columns if column.role == "target"]
        marks = sorted({mark for own in self._descriptions.values() for mark in own.missing_marks})
        phrases = [*features, *outputs, *remarks(outputs, self._class_names(), marks), meaning.RARE_CATEGORIES]
        if not outputs or len(phrases) > records.MAX_FEATURES:
            raise NoResult(f"a task cannot hold {len(features)} features and {len(outputs)} outputs")
        unscaled = len(features) - len(scaled)
        return records.Encoding(
            classes=len(outputs),
            meaning=list(map(meaning.shortened, phrases)),
            feature_mean=[totals[name].mean for name in scaled] + [0.0] * unscaled,
            feature_std=[totals[name].deviation or 1.0 for name in scaled] + [1.0] * unscaled,
            target_mean=[total.mean if total.weight else 0.0 for total in targets],
            target_std=[(total.weight and total.deviation) or 1.0 for total in targets],
        )

    def _has_gaps(self, column: str) -> bool:
        return any(table[column].has_gaps for table in self._tables.values())

    def _outputs(self, column: records.SurveyColumn) -> list[str]:
        if column.role in ("classes", "tags"):
            phrase = meaning.class_ if column.role == "classes" else meaning.tag
            return [phrase(column.name, value) for value in self.values(column.name)]
        if column.role in ("target", "label"):
            return [(meaning.target if column.role == "target" else meaning.label)(column.name)]
        return []

    def _class_names(self) -> list[str]:
        """Spell each class as the first silo that shows it does."""
        names = []
        for name in (column.name for column in self._columns if column.role == "classes"):
            for value in self.values(name):
                plain = plain_spelling(value)
                having = (self._descriptions[s] for s, table in self._tables.items() if value in table[name].values)
                names.append(next((own.spellings.get(value, plain) for own in having), plain))
        return names

    def _other_layouts(self) -> dict[str, Objection]:
        layouts = {silo: frozenset((c.name, c.role) for c in table.values()) for silo, table in self._tables.items()}
        counts, found = Counter(layouts.values()), {}
        for silo, own in layouts.items():
            other = next((layout for layout, _ in counts.most_common(2) if layout != own), own)
            if other != own and counts[other] >= counts[own]:
                name, _ = min(own ^ other)
                here, there = (ROLE_NAMES[role] if (role := dict(one).get(name)) else "absent" for one in (own, other))
                others = some([peer for peer, layout in layouts.items() if layout == other])
                problem = f"the column {name!r} is {here} here, and {there} at {others}"
                advice = "Every silo needs the same columns, with the same label and the same ones categorical."
                found[silo] = Objection("columns", name, "data", f"{problem}. {advice}")
        return found

    def _other_values(self, column: records.SurveyColumn) -> Iterable[tuple[str, Objection]]:
        """Find the silos that spell a value in another way, or share no value with the others."""
        name = column.name
        if name in self._survey.values or column.role not in ("category", "classes", "tags"):
            return
        values = {silo: table[name].values for silo, table in self._tables.items()}
        counts = Counter(value for own in values.values() for value in set(own))
        alike: dict[object, list[str]] = {}
        for value, _ in counts.most_common():
            alike.setdefault(_essence(value), []).append(value)
        sides = _sides(values)
        # A category such as the ward may have other values in each silo.
        if column.role == "category" and len(values) > 2 and max(counts.values(), default=0) == 1:
            sides = []
        advice = "Write it as the others do, or have the server's config list every value under data.values."
        for silo, own in values.items():
            twins = ((v, o) for v in own for o in alike[_essence(v)][:2] if o != v and counts[o] >= counts[v])
            side = next((silos for silos, _ in sides if silo in silos), None)
            rivals = [theirs for silos, theirs in sides if side and silos != side and len(silos) >= len(side)]
            if twin := next(twins, None):
                problem = f"{twin[0]!r:.60} here is {twin[1]!r:.60} at other silos"
                if plain_spelling(twin[0]) == plain_spelling(twin[1]):  # Their files may well spell it alike.
                    problem += ", since one silo reads numbers and another text. Look for a word in it"
            elif rivals:
                ours, theirs = (some([f"{plain_spelling(v)!r:.60}" for v in sorted(one)]) for one in (own, rivals[0]))
                problem = f"this silo has {ours}, where others have only {theirs}"
            else:
                continue
            yield silo, Objection("values", name, "data", f"in the column {name!r}, {problem}. {advice}")


def listed_values(values: Sequence[str | float]) -> list[str]:
    """Write the values of `data.values` as a table's reader does: as numbers if all are."""
    texts = list(map(as_text, values))
    numbers = [read_number(text, ".") for text in texts]
    return list(dict.fromkeys(texts if None in numbers else map(str, numbers)))


def renamed_labels(relabel: Mapping[str | float, str | float]) -> list[str]:
    """Return the labels that `data.relabel` leaves none of, both as text and as numbers."""
    old, new = (
        {form for v in side for form in (as_text(v), *listed_values([v]))} for side in (relabel, relabel.values())
    )
    return sorted(old - new)


def _sides(values: Mapping[str, Sequence[str]]) -> list[tuple[set[str], set[str]]]:
    """Group the silos that shared values connect, each group with its values. One value alone says nothing."""
    sides: list[tuple[set[str], set[str]]] = []
    for silo, own in values.items():
        linked = [side for side in sides if not side[1].isdisjoint(own)]
        sides = [side for side in sides if side[1].isdisjoint(own)]
        sides.append(({silo}.union(*(silos for silos, _ in linked)), set(own).union(*(known for _, known in linked))))
    return [side for side in sides if len(side[1]) > 1]


def plain_spelling(value: str) -> str:
    """Write a value as a reader of the task would if no remark said otherwise."""
    return value.removesuffix(".0") if read_number(value, ".") is not None else value


def _essence(value: str) -> object:
    """Return what two spellings of one value have in common."""
    number = read_number(value, ".")
    return folded(unicodedata.normalize("NFKC", value)).rstrip(".") if number is None else number
