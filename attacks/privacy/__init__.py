"""Passive attacks that infer the clients' data from what one party holds after training."""
