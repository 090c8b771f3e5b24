"""The CUDA backend: the portable kernels for dense networks, and torch for any other."""
