"""Sets up the organisations, their certificate authorities, each node's identity, and the networks between them."""
