"""From an observation to an agent's outputs: features, architectures and their torch modules."""
