"""Environments that Numba compiles, and the groups that step them with no Python."""
