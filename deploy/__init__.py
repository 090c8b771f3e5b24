"""Divides a run among processes, and starts and supervises them: here, under MPI or on Slurm."""
