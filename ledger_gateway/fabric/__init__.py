"""Hyperledger Fabric as the ledger. Everything in here needs the extra `fabric`."""
