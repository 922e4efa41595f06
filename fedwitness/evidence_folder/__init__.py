"""Writes the evidence folder: the ledger, and only those files that an auditor needs."""
