"""Policies as actors run them: in NumPy, with torch loaded only for a user's own code."""
