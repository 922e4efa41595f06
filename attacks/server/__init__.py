"""Attacks by the server."""
