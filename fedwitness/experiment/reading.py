"""Declares the data settings that it takes to read new inputs as the training files were read."""

from fedwitness.chaincode import records
from fedwitness.fl_nodes.data.tables.spelling import as_text

from ..scenarios.schema import Data

_LONGEST = 256


def declared_reading(settings: Data) -> records.Reading | None:
    """Return what a task says of a built-in reader's settings, or None if there is nothing to say."""
    given = settings.parameters if settings.name in ("csv", "image-folder") and not settings.shaper else {}
    relabel = given.get("relabel") or {}
    reading = records.Reading(
        columns=[_text(name) for name in given.get("columns") or ()],
        relabel={_text(old): _text(new) for old, new in relabel.items()},
        separator=given.get("separator") and given["separator"][:_LONGEST],
        size=given.get("size") and int(given["size"]),
    )
    return None if reading == records.Reading() else reading


def _text(value: str | float) -> str:
    return as_text(value)[:_LONGEST]
