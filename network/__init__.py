"""Who exists: organisations, their certificate authorities, and each node's identity."""
