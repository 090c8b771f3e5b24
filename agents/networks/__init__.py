"""The built-in torch networks, and the inputs that they read."""
