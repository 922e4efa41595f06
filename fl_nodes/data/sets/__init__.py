"""The built-in data sets: one format to a file."""
