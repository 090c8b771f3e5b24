"""What a run prints and writes while it trains: logs, metrics and its profile."""
