"""The contract's key-value state, in SQLite so that memory does not grow with history."""

import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path


class KeyValues:
    """A key-value store in SQLite. With no path, it is temporary. Not thread-safe: the caller does the locking."""

    def __init__(self, path: Path | None = None) -> None:
        self._db = sqlite3.connect(path or "", check_same_thread=False)
        if path:
            self._db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON")
        self._db.execute("CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB NOT NULL)")

    def get(self, key: str) -> bytes | None:
        row = self._db.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
        return None if row is None else bytes(row[0])

    def scan(self, start: str, end: str) -> Iterator[tuple[str, bytes]]:
        return self._db.execute("SELECT key, value FROM state WHERE key >= ? AND key < ? ORDER BY key", (start, end))

    def update(self, values: Mapping[str, bytes]) -> None:
        if values:
            with self._db:
                self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", values.items())

    def close(self) -> None:
        self._db.close()


class Draft:
    """The state as one transaction sees it. Its writes are buffered here until the caller commits them."""

    def __init__(self, public: KeyValues, private: KeyValues | None = None) -> None:
        self._private = private
        self.get = public.get
        self.scan = public.scan
        self.writes: dict[str, bytes] = {}
        self.private_writes: dict[str, bytes] = {}

    def prefetch(self, keys: list[str]) -> None:
        """Do nothing, since a read is cheap here."""

    def put(self, key: str, value: bytes) -> None:
        self.writes[key] = value

    def get_private(self, key: str) -> bytes | None:
        return self._private.get(key) if self._private else None

    def put_private(self, key: str, value: bytes) -> None:
        self.private_writes[key] = value
