"""Serves groups of environments to clients over ZeroMQ."""
