"""Attacks on secure aggregation, by the server or by a client."""
