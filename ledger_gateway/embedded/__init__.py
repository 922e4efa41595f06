"""The embedded ledger: one party's signed, hash-chained log in a SQLite file."""
