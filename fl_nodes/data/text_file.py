"""Reads a user's text file in the encoding that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .samples import DataError


@contextmanager
def open_text(path: Path, encoding: str, save_as: str = "UTF-8") -> Iterator[TextIO]:
    """Open the text with Unix line ends, after any byte-order mark. An error advises saving it as `save_as`."""
    try:
        file = path.open(encoding=encoding)
    except LookupError:
        raise DataError("data.encoding", f"no encoding is named {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    try:
        with file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError:
        advice = f"Save it as {save_as}, or name its encoding here, such as cp1252 or utf-16."
        raise DataError("data.encoding", f"{path} is not in {encoding.upper()}. {advice}") from None
