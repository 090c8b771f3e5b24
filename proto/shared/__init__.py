"""Carries steps through shared memory, between a client and a worker on one machine."""
