"""A sum tree is one array. The root is 0, and node i's children start at fanout i + 1.

Only the leaves that exist are stored, so the last nodes have fewer children or none.
"""


def tree_shape(size: int, fanout: int) -> tuple[int, int]:
    """Return the node that is the first leaf, and the levels above the leaves."""
    first_leaf = levels = 1
    while fanout**levels < size:
        first_leaf = first_leaf + fanout**levels
        levels = levels + 1
    return first_leaf, levels
