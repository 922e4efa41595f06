"""Attacks on the exchange, through the interceptor."""
