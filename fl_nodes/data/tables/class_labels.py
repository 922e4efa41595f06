"""Finds a class by the label that the data gives it."""

from fedwitness.chaincode.records import Encoding

from .. import meaning

Label = str | bool | int | float

_TRUTHS = {True: {"true", "yes"}, False: {"false", "no"}}


def class_labels(encoding: Encoding) -> list[str]:
    """Return each class's label as the data spells it, or its number if the data has no other."""
    labels = []
    for n, value in enumerate(_values(encoding)):
        remark = f"class {n} is written "
        spellings = (phrase.removeprefix(remark) for phrase in encoding.meaning if phrase.startswith(remark))
        labels.append(next(spellings, value.removesuffix(".0") if _number(value) is not None else value))
    return labels


def class_of(label: Label, encoding: Encoding) -> int | None:
    """Return the number of the class with this label. YAML may have made a number or a truth value of it."""
    labels = class_labels(encoding)
    if isinstance(label, bool):
        found = [n for n, text in enumerate(labels) if text.lower() in _TRUTHS[label]]
    elif str(label) in labels:
        found = [labels.index(str(label))]
    else:
        number = _number(str(label))
        found = [n for n, value in enumerate(_values(encoding)) if number is not None and _number(value) == number]
    return found[0] if len(found) == 1 else None


def _values(encoding: Encoding) -> list[str]:
    # A feature's phrase may look like an output's, and the features come first.
    phrases = [phrase for phrase in encoding.meaning if meaning.is_output(phrase)][-encoding.classes :]
    if len(phrases) < encoding.classes:
        return list(map(str, range(encoding.classes)))
    return [phrase.partition(" = ")[2] or phrase for phrase in phrases]


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
