"""What a client and the server compute in a round. No algorithm opens a socket or calls a ledger."""
