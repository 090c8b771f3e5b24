"""The built-in agents' updates without torch, on the CPU's kernels or on OpenCL."""
