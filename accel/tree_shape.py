"""The layout of a sum tree in one array.

The root is node 0, and node i's children start at `fanout * i + 1`.
Only the leaves that exist are stored, so the last nodes have fewer children or none.
"""


def tree_shape(size: int, fanout: int) -> tuple[int, int]:
    """Return the index of the first leaf, and the number of levels above the leaves."""
    first_leaf = 1
    levels = 1
    while fanout**levels < size:
        first_leaf += fanout**levels
        levels += 1
    return first_leaf, levels
