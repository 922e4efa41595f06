"""Numbers as people write them in a table. Where a spelling could mean two things, the user decides."""

import re
from collections.abc import Iterable

from ..samples import DataError


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}(?P<gap>[{thousands} '\u00a0\u202f\u2019])\d{{3}}((?P=gap)\d{{3}})*)"
    return re.compile(rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?", re.ASCII)


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}


def read_number(text: str, decimal: str) -> float | None:
    if not (found := _SPELLINGS[decimal].fullmatch(text)):
        return None
    digits = text.replace(found["gap"], "") if found["gap"] else text
    return float(digits.replace(",", ".").replace("\u2212", "-"))


def decimal_mark(cells: Iterable[tuple[str, str]], delimiter: str) -> str:
    """The one mark that fits these (place, text) cells."""
    only: dict[str, str] = {}
    doubtful = None
    for place, text in cells:
        if "," not in text and "." not in text:
            continue
        readings = {mark: value for mark in ".," if (value := read_number(text, mark)) is not None}
        if len(readings) == 1:
            only.setdefault(next(iter(readings)), f"{text!r} in {place}")
        # Where commas part the columns, 1.234 is no thousand.
        elif readings and ("," in text or delimiter != ","):
            doubtful = doubtful or f"{text!r} in {place}"
    if len(only) == 2:
        raise DataError("data.path", f"{only['.']} has a decimal point, but {only[',']} a decimal comma")
    if doubtful and not only:
        raise DataError("data.decimal", f'{doubtful} may be a fraction or a thousand. Set this to "." or ",".')
    return next(iter(only), ".")
