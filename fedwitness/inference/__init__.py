"""Runs a task's model on new inputs: what `trace` and `predict` share."""
