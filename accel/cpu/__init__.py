"""The CPU backend: Numba and BLAS, and torch for recurrent cores and users' modules."""
