"""Identities, the ledger and its verification, and the JSON-RPC service through which nodes reach it."""
