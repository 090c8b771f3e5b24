"""Generates a Vitis project for a policy, and describes the binaries that come of one."""
