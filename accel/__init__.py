"""The compiler's graphs, and the backends that run them on a CPU, a GPU or an FPGA."""
