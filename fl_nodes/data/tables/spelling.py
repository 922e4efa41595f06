"""How a cell spells a name, a number, or a missing value."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import product

PADDING = " \t\r\n\u00a0\u200b\ufeff"
# Besides the point or comma that is not the decimal mark.
THOUSANDS_MARKS = " '\u00a0\u202f\u2019"
_USUAL_MARKS = frozenset(
    "".join(letters)
    for mark in ("", "?", "na", "n/a", "#n/a", "nan")
    for letters in product(*({letter, letter.upper()} for letter in mark))
)


def tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip(PADDING)


def folded(name: str) -> str:
    """Normalise a name's case and spaces, for comparing it with others."""
    return " ".join(tidy(name).casefold().split())


def _pattern(decimal: str, thousands: str) -> str:
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{gap}]\d{{3}})+" for gap in thousands + THOUSANDS_MARKS)
    return rf"^[-+{chr(0x2212)}]?(?:(?:\d+|{grouped})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?$"


# By decimal mark, in the syntax that Python and Arrow share.
NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def read_number(text: str, decimal: str) -> float | None:
    if not re.fullmatch(NUMBER[decimal], text, re.ASCII):
        return None
    digits = re.sub(f"[^-+\u2212\\deE{decimal}]", "", text)
    return float(digits.replace(",", ".").replace("\u2212", "-"))


def as_text(value: str | float) -> str:
    """Write a value of the scenario as a cell would spell it."""
    return tidy(value) if isinstance(value, str) else repr(value).removesuffix(".0")


class MissingMarks:
    """What marks a missing value: the usual texts in any case, and a user's `own`. A number has all its spellings."""

    def __init__(self, own: Iterable[str | float]) -> None:
        self.own = sorted(set(map(as_text, own)) - _USUAL_MARKS)
        self.texts = _USUAL_MARKS.union(self.own)
        self.numbers = [number for mark in self.own if (number := read_number(mark, ".")) is not None]
        #: Whether a decimal comma would make a number of a mark, which only its text then tells from a value.
        self.need_text = any(read_number(mark, ",") not in (None, read_number(mark, ".")) for mark in self.own)

    def match(self, text: str, decimal: str) -> bool:
        return text in self.texts or (bool(self.numbers) and read_number(text, decimal) in self.numbers)
