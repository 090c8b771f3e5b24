"""Tracks a rank's actors and env servers as they join, leave and come back."""
