// An n-ary sum tree of `size` priorities, for prioritised replay. Tree starts as zeros.
// The root is Tree[0], node i's children start at FANOUT * i + 1, and the leaves come last.
// With L levels above the leaves, Tree has (FANOUT^L - 1) / (FANOUT - 1) + size floats.

#ifndef FANOUT
#define FANOUT 16
#endif

enum Operation {
  SET = 0,     // inserts or updates: leaf Leaves[i] gets the priority Values[i]
  SAMPLE = 1,  // Values[i] is a running sum, and becomes the priority of the leaf Leaves[i] it is in
};

static void read_children(const float *Tree, int nodes, int parent, float children[FANOUT]) {
  for (int i = 0; i < FANOUT; i++) {
#pragma HLS PIPELINE
    const int child = FANOUT * parent + 1 + i;
    children[i] = child < nodes ? Tree[child] : 0.0f;
  }
}

// Each ancestor is summed afresh, so that rounding errors do not build up.
static void set(float *Tree, int nodes, int node, float priority) {
  Tree[node] = priority;
  while (node > 0) {
    float children[FANOUT], total = 0.0f;
    node = (node - 1) / FANOUT;
    read_children(Tree, nodes, node, children);
    for (int i = 0; i < FANOUT; i++) total += children[i];
    Tree[node] = total;
  }
}

// A sum that rounding has carried too far finds the last leaf that has any priority.
static int find(const float *Tree, int nodes, int first_leaf, float rest) {
  int node = 0;
  while (node < first_leaf) {
    float children[FANOUT];
    read_children(Tree, nodes, node, children);
    int chosen = 0;
    bool found = false;
    for (int i = 0; i < FANOUT; i++) {
      if (!found && children[i] > 0.0f) {
        chosen = i;
        found = rest < children[i];
        if (!found) rest -= children[i];
      }
    }
    if (!found) rest = 3e38f;
    node = FANOUT * node + 1 + chosen;
  }
  return node;
}

extern "C" void sum_tree(float *Tree, int *Leaves, float *Values, int size, int count, int operation) {
#pragma HLS INTERFACE m_axi port=Tree offset=slave bundle=gmem_Tree
#pragma HLS INTERFACE m_axi port=Leaves offset=slave bundle=gmem_Leaves
#pragma HLS INTERFACE m_axi port=Values offset=slave bundle=gmem_Values
  int first_leaf = 1;
  for (long level = FANOUT; level < size; level *= FANOUT) first_leaf += level;
  for (int i = 0; i < count; i++) {
    if (operation == SET) {
      set(Tree, first_leaf + size, first_leaf + Leaves[i], Values[i]);
    } else {
      const int node = find(Tree, first_leaf + size, first_leaf, Values[i]);
      Leaves[i] = node - first_leaf;
      Values[i] = Tree[node];
    }
  }
}
