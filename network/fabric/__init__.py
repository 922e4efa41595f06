"""A Fabric network of native processes on loopback: its files, its nodes and its channel."""
