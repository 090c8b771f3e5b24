"""Generates a Vitis project for a policy, and reads the manifests of prebuilt binaries."""
