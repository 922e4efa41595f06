"""The phrases that say what a feature or a class stands for. Ledgers store them, so they never change."""

import hashlib

_NUMBER, _GAP, _CLASS = "the column ", " is missing", "the class "
# What the ledger takes, and how much of a longer phrase is kept at each end.
_LONGEST, _HEAD, _TAIL = 256, 140, 100


def number(column: str) -> str:
    return _NUMBER + column


def gap(column: str) -> str:
    return column + _GAP


def gap_of(number: str) -> str:
    """The phrase for the gaps in the column of that phrase."""
    return gap(number.removeprefix(_NUMBER))


def category(column: str, value: object) -> str:
    return f"{column} = {value}"


def label(column: str, value: object) -> str:
    return f"{_CLASS}{column} = {value}"


def is_number(phrase: str) -> bool:
    return phrase.startswith(_NUMBER)


def is_gap(phrase: str) -> bool:
    return phrase.endswith(_GAP) and " = " not in phrase and not is_number(phrase)


def is_label(phrase: str) -> bool:
    return phrase.startswith(_CLASS)


def column_of(phrase: str) -> str:
    """The column that a feature comes from: as much of its name as every shortened phrase keeps."""
    name = phrase.removeprefix(_NUMBER) if is_number(phrase) else phrase.partition(" = ")[0].removesuffix(_GAP)
    return name[: _HEAD - len(_NUMBER)]


def shortened(phrase: str) -> str:
    """The phrase as the ledger has it. A digest takes the place of a long one's middle, so no two become one."""
    if len(phrase) <= _LONGEST:
        return phrase
    return f"{phrase[:_HEAD]}...{hashlib.sha256(phrase.encode()).hexdigest()[:10]}...{phrase[-_TAIL:]}"
