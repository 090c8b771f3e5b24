"""Ordering LLVM's passes to shrink a program."""
