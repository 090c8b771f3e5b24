"""The checks that `rollcast check` runs on an environment or an env server."""
