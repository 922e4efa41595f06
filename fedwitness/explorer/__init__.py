"""`fedwitness explore`: the report as a live page, served read-only on loopback."""
