"""Saves where a group's environments are, and brings new ones to the same place."""
