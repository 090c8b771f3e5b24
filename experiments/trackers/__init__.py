"""Sends a run's settings, metrics and final policy to Weights & Biases or MLflow."""
