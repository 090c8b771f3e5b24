"""Trains a game: one copy of the agent for each team of its players."""
