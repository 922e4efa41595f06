"""Rules that turn a round's models into the next one. Pure NumPy, so the audit runs the same code."""
