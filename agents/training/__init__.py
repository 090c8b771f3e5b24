"""One trainer, which compiles an agent's updates, and a learner for each source of steps."""
