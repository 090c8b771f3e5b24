"""Hosts groups of environments, and is their client. Never imports torch."""
