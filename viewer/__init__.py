"""Frames and live curves in a browser, or in a video file."""
