"""PettingZoo environments, which Rollcast calls games."""
