"""Stores model files, and moves them between nodes over HTTPS."""
