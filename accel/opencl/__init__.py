"""The OpenCL backend: graphs built from source, or an FPGA's prebuilt binary."""
