"""The audit's checks, one to a file."""
