// The sum tree's kernels. The root is node 0, and node i's children start at fanout * i + 1.

KERNEL tree_set(int count, GLOBAL float *tree, GLOBAL const int *nodes, GLOBAL const float *values) {
  if (INDEX < count) tree[nodes[INDEX]] = values[INDEX];
}

KERNEL tree_get(int count, GLOBAL const float *tree, GLOBAL const int *nodes, GLOBAL float *values) {
  if (INDEX < count) values[INDEX] = tree[nodes[INDEX]];
}

// Replaces each node by its parent, and recomputes the parent. Siblings write the same sum.
KERNEL tree_parents(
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
