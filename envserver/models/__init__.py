"""Steps imagined copies of an environment, for tree search."""
