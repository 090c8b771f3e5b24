"""Kernels that OpenCL and CUDA both compile, and the host code that both run them by."""
