"""HTTP over mutual TLS, for the gateway and for the exchange of models."""
