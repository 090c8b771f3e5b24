"""Recipes for families of environments."""
