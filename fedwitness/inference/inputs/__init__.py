"""Reads a user's inputs, and encodes them as the task on the ledger does."""
