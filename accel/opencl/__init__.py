"""The OpenCL backend: the portable kernels built from source, or an FPGA's prebuilt binary."""
