"""The algorithms that learn from tree search."""
