"""Runs a Flower app over the ledger. Only `runtime` imports Flower."""
