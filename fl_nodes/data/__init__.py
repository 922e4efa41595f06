"""Data sets, and the ways to share them out among clients."""
