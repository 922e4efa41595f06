"""Finds, loads and checks the plug-ins that a scenario names."""
