"""The CPU backend: Numba kernels for dense layers, and torch for convolutions."""
