"""Sets up one rank of a training run, and hands it to the round loop."""
