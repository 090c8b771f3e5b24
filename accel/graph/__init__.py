"""Graphs of array operations as plain data, and the passes over them. Nothing here needs torch."""
