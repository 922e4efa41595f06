"""report.html, and its plots as files."""
