"""The host's side of learning: rounds, episodes, replay and normalisers."""
