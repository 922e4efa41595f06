"""Names the file, where one in a role's private/ cannot be used."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm

from fedwitness.chaincode.refusal import Refusal
from fedwitness.ledger_gateway.identity import Signer

from ..errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """A failure to read or parse inside is an `InputError` about `path`."""
    try:
        yield path
    except (FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm, Refusal, sqlite3.DatabaseError):
        raise InputError(f"{path} is missing or damaged. Put it back from a backup.") from None


def signer_from(path: Path) -> Signer:
    with reading(path):
        (signer := Signer(path)).sign(b"")  # The key is read only when it is first used.
    return signer
