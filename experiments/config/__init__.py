"""Turns overrides, presets and files into one validated configuration."""
