"""Copies a run's metrics.csv and parameters to TensorBoard or MLflow, from a process of its own."""
