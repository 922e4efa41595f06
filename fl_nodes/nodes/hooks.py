"""To be removed: use `events`."""

from typing import Any, Protocol


class Report(Protocol):
    def __call__(self, kind: Any, /, **details: Any) -> None: ...


def unheard(kind: Any, /, **details: Any) -> None:
    """The `Report` for when nobody watches."""
