"""Configuration, run folders, reports and evaluation."""
