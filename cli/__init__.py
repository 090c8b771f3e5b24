"""The console scripts. Imports are lazy, so that `--help` is instant."""
