#include "top.h"

#define LINEAR(x) (x)
#define RELU(x) ((x) < 0.0f ? 0.0f : (x))

// One weight streams in each cycle, and serves the whole batch at once.
// It is a macro because OpenCL C cannot pass both global and private arrays to one function.
#define DENSE(x, inputs, weights, y, units, has_bias, ACTIVATE)               \
  do {                                                                        \
    for (int unit = 0; unit < units; unit++) {                                \
      _Pragma("HLS PIPELINE")                                                 \
      const float bias = has_bias ? weights[inputs * units + unit] : 0.0f;    \
      for (int env = 0; env < BATCH; env++) y[unit * BATCH + env] = bias;     \
    }                                                                         \
    for (int input = 0; input < inputs; input++) {                            \
      float column[BATCH];                                                    \
      _Pragma("HLS ARRAY_PARTITION variable=column complete")                 \
      for (int env = 0; env < BATCH; env++) {                                 \
        _Pragma("HLS PIPELINE")                                               \
        column[env] = x[input * BATCH + env];                                 \
      }                                                                       \
      for (int unit = 0; unit < units; unit++) {                              \
        _Pragma("HLS PIPELINE")                                               \
        const float weight = weights[input * units + unit];                   \
        for (int env = 0; env < BATCH; env++)                                 \
          y[unit * BATCH + env] += weight * column[env];                      \
      }                                                                       \
    }                                                                         \
    for (int i = 0; i < units * BATCH; i++) {                                 \
      _Pragma("HLS PIPELINE")                                                 \
      y[i] = ACTIVATE(y[i]);                                                  \
    }                                                                         \
  } while (0)

KERNEL top(@ports) {
@body
}
