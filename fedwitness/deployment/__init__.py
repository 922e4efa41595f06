"""Runs one role on one host."""
