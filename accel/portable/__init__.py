"""Kernels that both OpenCL and CUDA compile, and the host code that launches them."""
