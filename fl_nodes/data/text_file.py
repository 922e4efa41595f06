"""Reads a user's text file in the encoding that they name."""

from pathlib import Path

from .samples import DataError


def read_text(path: Path, encoding: str, save_as: str = "UTF-8") -> str:
    """Return the text with Unix line ends and no byte-order mark. An error advises saving it as `save_as`."""
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise DataError("data.encoding", f"no encoding is named {encoding!r}. Try utf-8, cp1252 or utf-16.") from None
    except UnicodeError:
        advice = f"Save it as {save_as}, or name its encoding here, such as cp1252 or utf-16."
        raise DataError("data.encoding", f"{path} is not in {encoding.upper()}. {advice}") from None
