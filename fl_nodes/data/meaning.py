"""The phrases that say what a feature or an output stands for. Ledgers store them, so they never change."""

import hashlib

_NUMBER, _GAP, _CLASS = "the column ", " is missing", "the class "
_TARGET, _LABEL, _TAG = "the target ", "the label ", "the tag "
_VOCABULARY = "a vocabulary with the digest "
# What the ledger takes, and how much of a longer phrase is kept at each end.
_LONGEST, _HEAD, _TAIL = 256, 140, 100

#: In a survey, a silo shows nothing that fewer of its rows have.
FEWEST_ROWS = 10
#: The last remark of an encoding that silos agreed on in a survey.
RARE_CATEGORIES = f"a category of fewer than {FEWEST_ROWS} rows in each silo has no feature"


def number(column: str) -> str:
    return _NUMBER + column


def gap(column: str) -> str:
    return column + _GAP


def gap_of(number: str) -> str:
    """Return the phrase for the gaps in the column of that phrase."""
    return gap(number.removeprefix(_NUMBER))


def category(column: str, value: object) -> str:
    return f"{column} = {value}"


def class_(column: str, value: object) -> str:
    return f"{_CLASS}{column} = {value}"


def target(column: str) -> str:
    """Return the phrase for a column of numbers to predict."""
    return _TARGET + column


def label(column: str) -> str:
    """Return the phrase for a column of 0 and 1 to predict."""
    return _LABEL + column


def tag(column: str, value: object) -> str:
    return f"{_TAG}{column} = {value}"


def vocabulary(digest: str) -> str:
    return _VOCABULARY + digest


def is_number(phrase: str) -> bool:
    return phrase.startswith(_NUMBER)


def is_gap(phrase: str) -> bool:
    return phrase.endswith(_GAP) and " = " not in phrase and not is_number(phrase)


def is_output(phrase: str) -> bool:
    return phrase.startswith((_CLASS, _TARGET, _LABEL, _TAG))


def is_tag(phrase: str) -> bool:
    return phrase.startswith(_TAG)


def is_vocabulary(phrase: str) -> bool:
    return phrase.startswith(_VOCABULARY)


def column_of(phrase: str) -> str:
    """Return the column that a feature comes from, cut to the length that a shortened phrase keeps."""
    name = phrase.removeprefix(_NUMBER) if is_number(phrase) else phrase.partition(" = ")[0].removesuffix(_GAP)
    return name[: _HEAD - len(_NUMBER)]


def whole_column_of(phrase: str) -> str:
    """Return the column of a number's or a gap's phrase that was not shortened."""
    return phrase.removeprefix(_NUMBER) if is_number(phrase) else phrase.removesuffix(_GAP)


def shortened(phrase: str) -> str:
    """Shorten a phrase to fit the ledger. A digest replaces its middle, so different phrases stay different."""
    if len(phrase) <= _LONGEST:
        return phrase
    return f"{phrase[:_HEAD]}...{hashlib.sha256(phrase.encode()).hexdigest()[:10]}...{phrase[-_TAIL:]}"
