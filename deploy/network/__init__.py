"""Chooses where inference runs for a distant env server, and connects a rank to an actor there."""
