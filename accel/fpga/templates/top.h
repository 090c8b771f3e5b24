// The policy @policy, for BATCH environments at once.
// In and Out are [feature][env]. Each W is a layer's [input][unit] weight, and then any bias.
// The kernel is both HLS C++ and OpenCL C, so that it can be tried without a board.
#ifndef TOP_H
#define TOP_H

#define BATCH @batch

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel void
#define GLOBAL __global
#define TANH(x) tanh(x)
#else
#include <math.h>
#define KERNEL extern "C" void
#define GLOBAL
#define TANH(x) tanhf(x)
#endif

KERNEL top(@ports);

#endif
