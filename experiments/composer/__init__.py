"""Chooses a job's devices and processes, by timing this machine or from PEARL's tables."""
