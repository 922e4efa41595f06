"""Reads the files in a role's private/, with an error that names a damaged one."""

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
    """Turn a failure to read or parse inside the block into an `InputError` about `path`."""
    try:
        yield path
    except (FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm, Refusal, sqlite3.DatabaseError):
        raise InputError(f"{path} is missing or damaged. Put it back from a backup.") from None


def signer_from(path: Path) -> Signer:
    """Load a key with its certificate, and check that it can sign."""
    with reading(path):
        (signer := Signer(path)).sign(b"")  # The key is read only when it is first used.
    return signer
