"""Reads and writes a run folder: its ledger, journal, results and locks."""
