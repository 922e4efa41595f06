"""The server and the client: they move records and files, and leave the arithmetic to the strategy."""
