"""Tree search, guided by a policy and its values."""
