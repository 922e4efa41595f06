"""Formats counts and lists for the notes that say what a reader did to the data."""

from collections.abc import Sequence

_MOST_NAMED = 30


def counted(count: int, noun: str, plural: str = "") -> str:
    """Write a count with its noun, such as "1 row" or "2 rows"."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def some(items: Sequence[str]) -> str:
    """Join the first items with commas, and count the rest."""
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
