"""What a learner keeps on the host: replay, data sets, normalisers and unfinished episodes."""
