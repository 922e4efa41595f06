"""The server and its clients: they meet only at the gateway and over HTTPS."""
