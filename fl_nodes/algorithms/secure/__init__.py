"""Secure aggregation that an outsider can verify, with no socket or ledger. See docs/secure-aggregation.md."""
