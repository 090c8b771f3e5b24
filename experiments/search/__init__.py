"""`rollcast tune`: looks for good settings, by Optuna or by population-based training."""
