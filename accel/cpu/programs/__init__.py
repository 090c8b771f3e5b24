"""Lists of compiled kernels, which threads run for a whole burst of updates without Python."""
