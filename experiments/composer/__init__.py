"""Chooses where a job runs: from measurements made here, or from PEARL's tables."""
