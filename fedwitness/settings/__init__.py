"""Reads and validates the YAML files that users write."""
