"""The classes that algorithms extend, and the registry that finds an algorithm by name."""
