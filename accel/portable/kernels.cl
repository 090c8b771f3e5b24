// The kernels of both the OpenCL and the CUDA backend. Matrices are row-major float32.
// A pointer comes with an offset wherever it may point into the flat buffer.

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define SHARED_POINTER __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GROUP_X ((int)get_group_id(0))
#define GROUP_Y ((int)get_group_id(1))
#define LANE_X ((int)get_local_id(0))
#define LANE_Y ((int)get_local_id(1))
#define INDEX ((int)get_global_id(0))
#else
#define KERNEL extern "C" __global__ void
#define FUNCTION __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER
#define BARRIER __syncthreads()
#define GROUP_X ((int)blockIdx.x)
#define GROUP_Y ((int)blockIdx.y)
#define LANE_X ((int)threadIdx.x)
#define LANE_Y ((int)threadIdx.y)
#define INDEX ((int)(blockIdx.x * blockDim.x + threadIdx.x))
#endif

#define TANH 1
#define RELU 2

// LANES x LANES work-items make a TILE x TILE block of a product, each a SPAN x SPAN part of it.
#define LANES 8
#define SPAN 4
#define TILE (LANES * SPAN)
#define DEPTH 16

// NaN must propagate, for the learner to detect it.
FUNCTION float activate(float x, int activation) {
  return activation == TANH ? tanh(x) : activation == RELU && x < 0.0f ? 0.0f : x;
}

// The index of A[row][k]. For a convolution, a row is one window of a channels-last image: `run`
// numbers from each of the window's lines, which are `line` apart.
FUNCTION int a_index(int windows, int row_start, int k, int k_step, int run, int line) {
  return row_start + (windows ? k / run * line + k % run : k * k_step);
}

// c = activate(A b + bias), for this work-group's tile. `starts` has where each row of A begins.
FUNCTION void tile_product(
    SHARED_POINTER float *a_tile, SHARED_POINTER float *b_tile, const int *starts, int windows,
    GLOBAL const float *a, int a_k_step, int run, int line,
    GLOBAL const float *b, int b_k_step, int b_column_step,
    GLOBAL const float *bias, int has_bias, int activation,
    GLOBAL float *c, int rows, int columns, int depth) {
  const int top = GROUP_X * TILE + LANE_Y * SPAN, left = GROUP_Y * TILE + LANE_X * SPAN;
  float sums[SPAN][SPAN];
  for (int i = 0; i < SPAN; i++)
    for (int j = 0; j < SPAN; j++) sums[i][j] = 0.0f;

  for (int first = 0; first < depth; first += DEPTH) {
    for (int i = 0; i < SPAN; i++) {
      for (int k = LANE_X; k < DEPTH; k += LANES) {
        const int inside = top + i < rows && first + k < depth;
        a_tile[k * TILE + LANE_Y * SPAN + i] =
            inside ? a[a_index(windows, starts[i], first + k, a_k_step, run, line)] : 0.0f;
      }
      for (int k = LANE_Y; k < DEPTH; k += LANES) {
        const int inside = left + i < columns && first + k < depth;
        b_tile[k * TILE + LANE_X * SPAN + i] =
            inside ? b[(first + k) * b_k_step + (left + i) * b_column_step] : 0.0f;
      }
    }
    BARRIER;
    if (top < rows && left < columns)
      for (int k = 0; k < DEPTH; k++)
        for (int i = 0; i < SPAN; i++)
          for (int j = 0; j < SPAN; j++)
            sums[i][j] += a_tile[k * TILE + LANE_Y * SPAN + i] * b_tile[k * TILE + LANE_X * SPAN + j];
    BARRIER;
  }
  for (int i = 0; i < SPAN && top + i < rows; i++)
    for (int j = 0; j < SPAN && left + j < columns; j++)
      c[(top + i) * columns + left + j] =
          activate(sums[i][j] + (has_bias ? bias[left + j] : 0.0f), activation);
}

// A matrix product with any strides: a dense layer, or either of its gradients. The bias follows b.
KERNEL product(
    GLOBAL const float *a, int a_row_step, int a_k_step,
    GLOBAL const float *b, int b_at, int b_k_step, int b_column_step, int has_bias, int activation,
    GLOBAL float *c, int c_at, int rows, int columns, int depth) {
  SHARED float a_tile[DEPTH * TILE], b_tile[DEPTH * TILE];
  int starts[SPAN];
  for (int i = 0; i < SPAN; i++) starts[i] = (GROUP_X * TILE + LANE_Y * SPAN + i) * a_row_step;
  tile_product(a_tile, b_tile, starts, 0, a, a_k_step, 1, 0, b + b_at, b_k_step, b_column_step,
               b + b_at + depth * columns, has_bias, activation, c + c_at, rows, columns, depth);
}

// An unpadded convolution and ReLU, channels last. The weight is [out, size, size, channels].
KERNEL convolve(
    GLOBAL const float *x, int height, int width, int channels,
    GLOBAL const float *weight, int weight_at, int size, int stride,
    GLOBAL float *y, int images, int out_channels) {
  SHARED float a_tile[DEPTH * TILE], b_tile[DEPTH * TILE];
  const int down = (height - size) / stride + 1, across = (width - size) / stride + 1;
  const int depth = size * size * channels;
  int starts[SPAN];
  for (int i = 0; i < SPAN; i++) {
    const int row = GROUP_X * TILE + LANE_Y * SPAN + i;
    const int top = row / (down * across) * height + row / across % down * stride;
    starts[i] = (top * width + row % across * stride) * channels;
  }
  tile_product(a_tile, b_tile, starts, 1, x, 0, size * channels, width * channels,
               weight + weight_at, 1, depth, weight + weight_at + out_channels * depth, 1, RELU,
               y, images * down * across, out_channels, depth);
}

// Converts channels-first pixels to scaled channels-last floats, so that bytes are sent as bytes.
KERNEL read_pixels(
    int count, GLOBAL const unsigned char *pixels, int is_float, int is_signed, float scale,
    GLOBAL float *y, int channels, int area) {
  if (INDEX >= count) return;
  const int from = (INDEX / (area * channels) * channels + INDEX % channels) * area + INDEX / channels % area;
  if (is_float) y[INDEX] = scale * ((GLOBAL const float *)pixels)[from];
  else y[INDEX] = scale * (is_signed ? (float)(signed char)pixels[from] : (float)pixels[from]);
}

// Backpropagates d_y through the activation that gave y.
KERNEL activation_backward(int count, GLOBAL float *d_y, GLOBAL const float *y, int activation) {
  if (INDEX >= count) return;
  const float out = y[INDEX];
  d_y[INDEX] = activation == TANH ? d_y[INDEX] * (1.0f - out * out) : out > 0.0f ? d_y[INDEX] : 0.0f;
}

KERNEL sum_rows(int columns, GLOBAL const float *x, int rows, GLOBAL float *sums, int sums_at) {
  if (INDEX >= columns) return;
  float sum = 0.0f;
  for (int row = 0; row < rows; row++) sum += x[row * columns + INDEX];
  sums[sums_at + INDEX] = sum;
}

// to = keep * to + take * from, on `columns` of each row. It joins, splits, adds and blends.
KERNEL combine(
    int count, int columns, GLOBAL float *to, int to_at, int to_width, float keep,
    GLOBAL const float *from, int from_at, int from_width, float take) {
  if (INDEX >= count) return;
  const int row = INDEX / columns, column = INDEX % columns, at = to_at + row * to_width + column;
  const float taken = take * from[from_at + row * from_width + column];
  to[at] = keep == 0.0f ? taken : keep * to[at] + taken;
}

// Moments that have decayed to nothing are zeroed, as subnormal numbers can be very slow.
KERNEL adam(
    int count, GLOBAL float *weights, int at, GLOBAL const float *gradient, float scale,
    float rate, float epsilon, GLOBAL float *square, GLOBAL float *mean, float unbias) {
  if (INDEX >= count) return;
  const float g = scale * gradient[INDEX];
  const float m = 0.9f * mean[INDEX] + 0.1f * g, v = 0.999f * square[INDEX] + 0.001f * g * g;
  mean[INDEX] = fabs(m) < 1e-30f ? 0.0f : m;
  square[INDEX] = v < 1e-30f ? 0.0f : v;
  weights[at + INDEX] -= rate * m / (sqrt(v * unbias) + epsilon);
}

KERNEL rmsprop(
    int count, GLOBAL float *weights, int at, GLOBAL const float *gradient, float scale,
    float rate, float epsilon, GLOBAL float *square) {
  if (INDEX >= count) return;
  const float g = scale * gradient[INDEX], v = 0.99f * square[INDEX] + 0.01f * g * g;
  square[INDEX] = v < 1e-30f ? 0.0f : v;
  weights[at + INDEX] -= rate * g / (sqrt(v) + epsilon);
}

// In the sum tree the root is 0, and node i's children start at fanout * i + 1.
KERNEL tree_set(int count, GLOBAL float *tree, GLOBAL const int *nodes, GLOBAL const float *values) {
  if (INDEX < count) tree[nodes[INDEX]] = values[INDEX];
}

KERNEL tree_get(int count, GLOBAL const float *tree, GLOBAL const int *nodes, GLOBAL float *values) {
  if (INDEX < count) values[INDEX] = tree[nodes[INDEX]];
}

// Replaces each node by its parent, and recomputes the parent. Siblings write the same sum.
KERNEL tree_update_parents(
    int count, GLOBAL float *tree, int size, int fanout, GLOBAL int *nodes) {
  if (INDEX >= count) return;
  const int parent = (nodes[INDEX] - 1) / fanout, first = fanout * parent + 1;
  float total = 0.0f;
  for (int child = first; child < first + fanout && child < size; child++) total += tree[child];
  tree[parent] = total;
  nodes[INDEX] = parent;
}

// If rounding made a sum too large, it finds the last leaf whose priority is not zero.
KERNEL tree_find(
    int count, GLOBAL const float *tree, int size, int fanout, int first_leaf,
    GLOBAL const float *sums, GLOBAL int *leaves) {
  if (INDEX >= count) return;
  int node = 0;
  float rest = sums[INDEX];
  while (node < first_leaf) {
    const int first = fanout * node + 1;
    int found = 0;
    node = first;
    for (int child = first; !found && child < first + fanout && child < size; child++) {
      if (tree[child] > 0.0f) {
        node = child;
        found = rest < tree[child];
        if (!found) rest -= tree[child];
      }
    }
    if (!found) rest = 3e38f;
  }
  leaves[INDEX] = node - first_leaf;
}
