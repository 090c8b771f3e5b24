"""Sizes, starts and supervises the roles."""
