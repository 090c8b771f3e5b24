"""What `rollcast check` does to an environment or an env server."""
