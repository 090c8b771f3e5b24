"""Starts runs and sweeps: in this process, on MPI ranks or as Slurm jobs."""
