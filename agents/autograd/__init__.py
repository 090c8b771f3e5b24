"""Runs an agent's own torch code, on a CPU or a GPU. Everything here loads torch."""
