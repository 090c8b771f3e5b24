"""Shows environments and a run's curves in a browser, or records the environments to a video."""
