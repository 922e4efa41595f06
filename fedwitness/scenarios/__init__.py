"""Scenarios: their keys, their files, and the plug-ins that they name."""
