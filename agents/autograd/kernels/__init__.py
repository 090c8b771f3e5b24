"""Runs parts of a torch update on the fused CPU kernels."""
