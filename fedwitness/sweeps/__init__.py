"""Sweeps: many runs, side by side, and the tables of their results."""
