"""Writes a task's final model for use, predicts with it, and verifies it against its history."""
