"""The errors that users see. Each explains itself, and has its exit code."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class FedwitnessError(Exception):
    exit_code = 1


class InputError(FedwitnessError):
    """Bad usage or input. Nothing was changed."""

    exit_code = 2


class RunFailed(FedwitnessError):
    """A run started and did not reach its end. Its folder can still be audited."""


class DamagedLedger(FedwitnessError):
    """The blocks are not what was signed, so their records are not shown."""


class BadSetting(InputError):
    """A problem at a dotted key of a scenario or config. The caller adds the file's name."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key = key
        self.problem = problem

    def under(self, prefix: str) -> "BadSetting":
        return BadSetting(f"{prefix}.{self.key}".strip("."), self.problem)


@contextmanager
def at(key: str) -> Iterator[None]:
    """Put `key` before the key of any `BadSetting` that the block raises."""
    try:
        yield
    except BadSetting as error:
        raise error.under(key) from error.__cause__


def suggestion(given: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the choices, or all of them."""
    options = list(choices)
    if nearest := difflib.get_close_matches(given[:100].lower(), options, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(options)}." if options else "There is none to choose from."
