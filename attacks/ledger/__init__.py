"""Attacks on what the ledger is told, by a client or by its operator, and on what it tells."""
