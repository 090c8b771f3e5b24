"""Code that depends on the installation: optional packages, and Numba's cache."""
