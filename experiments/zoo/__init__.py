"""Reads RL Baselines3 Zoo's recipes, and knows Stable-Baselines3's names for settings."""
