"""The SQLite file that holds the blocks, and nothing else."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from ..checkpoint import Checkpoint
from ..ledger import FABRIC_MANIFEST, BrokenChain, CannotOpenLedger, VerifiedBlock, create_atomically
from .blocks import Block, ChainVerifier

FILE_NAME = "ledger.sqlite"
MAX_BLOCK_BYTES = 64 * 2**20

_SCHEMA = """
CREATE TABLE blocks (
    number INTEGER PRIMARY KEY, header BLOB NOT NULL, body BLOB NOT NULL, signature BLOB NOT NULL
)"""
_AS_BYTES = ", ".join(f"CAST(IFNULL({name}, '') AS BLOB)" for name in ("header", "body", "signature"))
# Faults of the reader's machine, which say nothing of what the file holds.
_CANNOT_READ = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("CANTOPEN", "BUSY", "LOCKED", "READONLY", "PERM", "IOERR", "NOMEM", "FULL", "PROTOCOL", "NOLFS")
}


class BlockFile:
    """Appends blocks to the ledger's file. A block is on the disk by the time `append` returns."""

    def __init__(self, folder: Path) -> None:
        self._db = sqlite3.connect(folder / FILE_NAME, check_same_thread=False)
        self._db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON")

    @staticmethod
    def create(folder: Path, genesis: Block) -> None:
        if folder.exists():
            raise FileExistsError(f"{folder} exists already")
        with create_atomically(folder) as draft, closing(sqlite3.connect(draft / FILE_NAME)) as db, db:
            db.execute(_SCHEMA)
            db.execute("INSERT INTO blocks VALUES (?, ?, ?, ?)", genesis)

    def append(self, *blocks: Block) -> None:
        with self._db:
            self._db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", blocks)

    def bodies_after(self, number: int) -> Iterator[tuple[int, bytes]]:
        return self._db.execute("SELECT number, body FROM blocks WHERE number > ? ORDER BY number", (number,))

    def close(self) -> None:
        # Back to one file that opens on read-only media. With a reader attached, the log stays, and is read.
        with suppress(sqlite3.OperationalError):
            self._db.executescript("PRAGMA busy_timeout=500; PRAGMA journal_mode=DELETE")
        self._db.close()


def recover(folder: Path) -> None:
    """Roll back a journal that a killed writer left. Only the ledger's writer may call this: readers never write."""
    if (folder / f"{FILE_NAME}-journal").exists():
        BlockFile(folder).close()


def stored_blocks(folder: Path, *, first: int | None = None, newest_first: bool = False) -> Iterator[Block]:
    """Yield the stored blocks, unverified. The file is opened read-only, and may come from anyone."""
    path = folder / FILE_NAME
    if not folder.is_dir():
        raise CannotOpenLedger(f"there is no folder {folder}")
    if not path.is_file():
        raise BrokenChain("ledger-unreadable", None, f"its folder holds neither {FILE_NAME} nor {FABRIC_MANIFEST}")
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
            db.text_factory = bytes
            db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BLOCK_BYTES)
            db.execute("PRAGMA trusted_schema=OFF")
            # A view of this name could run without end.
            if not db.execute("SELECT 1 FROM sqlite_master WHERE type='table' AND name='blocks'").fetchone():
                raise BrokenChain("ledger-unreadable", None, f"{FILE_NAME} has no table of blocks")
            order = "DESC" if newest_first else "ASC"
            where = "" if first is None else f"WHERE number >= {first:d}"
            for row in db.execute(f"SELECT number, {_AS_BYTES} FROM blocks {where} ORDER BY number {order}"):
                yield Block(*row)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _CANNOT_READ:
            raise CannotOpenLedger(f"cannot read {path}: {error}") from None
        raise BrokenChain("ledger-unreadable", None, f"SQLite cannot read {FILE_NAME}: {error}") from None


def verified_blocks(folder: Path, chain: ChainVerifier | None = None) -> Iterator[VerifiedBlock]:
    """Verify and yield each block that `chain` has not seen, in order. Raises `BrokenChain` at the first damage."""
    chain = chain or ChainVerifier()
    for block in stored_blocks(folder, first=chain.height or None):
        yield chain.verify(block)
    if chain.height == 0:
        raise BrokenChain("block-missing", 0, "the ledger holds no block at all")


def copy_ledger(source: Path, folder: Path) -> None:
    """Copy the blocks in `source`, unverified, into a new `folder`."""
    with create_atomically(folder) as draft, closing(sqlite3.connect(draft / FILE_NAME)) as db, db:
        db.execute(_SCHEMA)
        db.executemany("INSERT INTO blocks VALUES (?, ?, ?, ?)", stored_blocks(source))


def take_checkpoint(folder: Path) -> Checkpoint:
    """Return a checkpoint of the stored blocks, without verifying them."""
    first, last = next(stored_blocks(folder), None), next(stored_blocks(folder, newest_first=True), None)
    if first is None or last is None:
        raise BrokenChain("block-missing", 0, "the ledger holds no block at all")
    return Checkpoint(format=1, trust_root=first.hash, height=last.number + 1, head=last.hash)
