"""The commands that deal with devices."""
