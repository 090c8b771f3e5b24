"""The round loop: credits, the collective and checkpoints."""
