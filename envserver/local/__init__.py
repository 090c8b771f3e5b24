"""Makes and steps groups of environments on this machine."""
