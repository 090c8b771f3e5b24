"""The updates of dense networks on the CPU, as programs that run a whole burst at once."""
