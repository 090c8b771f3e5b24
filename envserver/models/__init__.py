"""The simulators that tree search steps: an environment's own model, or copies of it."""
