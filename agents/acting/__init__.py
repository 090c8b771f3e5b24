"""Chooses actions: the step in torch, its recording, and the policies that run either."""
