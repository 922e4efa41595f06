"""How silos agree on their tables' encoding when the server has no data. No socket or ledger."""
