"""Actors: the processes that run the policy on environments and collect rollouts."""
