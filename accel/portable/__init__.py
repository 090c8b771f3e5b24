"""Compiles graphs to C that both OpenCL and CUDA build, and runs it."""
