"""Runs all the roles of a scenario on one machine."""
