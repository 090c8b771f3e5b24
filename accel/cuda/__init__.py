"""The CUDA backend: emitted kernels to act, and torch to learn."""
