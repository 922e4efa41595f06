"""Scripted demos, which start real roles and narrate what those did."""
