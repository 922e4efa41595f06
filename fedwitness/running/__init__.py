"""Runs a scenario: starts its processes, watches them, and writes the run folder."""
