"""Saves the state of a group's environments, and restores it in new ones."""
