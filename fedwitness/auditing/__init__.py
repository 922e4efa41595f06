"""The audit. It reads ledger/ and the model files, needs no key, and runs no code that a ledger names."""
