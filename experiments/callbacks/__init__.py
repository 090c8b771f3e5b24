"""Callbacks: a user's code that follows a run, and changes it between rounds."""
