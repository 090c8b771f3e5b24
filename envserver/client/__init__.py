"""Finds env servers, and steps the groups that they serve."""
