"""What a model is trained for: a loss and its metrics."""
