"""A rank's side of training: the round loop, credits for actors, MPI and checkpoints."""
