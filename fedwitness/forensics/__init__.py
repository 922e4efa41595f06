"""Finds the faulty clients of a round, from the ledger and the stored models."""
