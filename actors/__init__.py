"""Turns observations into actions, and steps into rollouts."""
