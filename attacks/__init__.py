"""The attack interface, and the built-in attacks: one to a file."""
