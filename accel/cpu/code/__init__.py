"""Turns kernels into machine code, through LLVM."""
