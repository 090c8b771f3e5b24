"""What the algorithms share, and what a new one is written with."""
