"""Which actors and env servers a rank has, as they join, leave and come back."""
