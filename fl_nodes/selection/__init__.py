"""Draws the clients of a round."""
