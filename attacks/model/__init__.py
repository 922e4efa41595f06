"""Attacks on the update that a client sends."""
