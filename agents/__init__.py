"""One file per algorithm, and the maths that they share."""
