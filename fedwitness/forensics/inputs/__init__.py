"""Reads the inputs that a user wants traced, and encodes them as the task on the ledger does."""
