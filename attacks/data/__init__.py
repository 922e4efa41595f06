"""Attacks on a client's training data."""
