"""The traversal of decision trees."""

import numpy as np

from hybridml.kernels.compiled import Floats, Integers
from hybridml.kernels.jit import jit_entry_point


@jit_entry_point
def traverse_trees(
    x: Floats,
    roots: Integers,
    feature: Integers,
    threshold: Floats,
    branches: Integers,
    leaves: Integers,
) -> None:
    """Fill `leaves` (trees, rows) with the leaf that each row of x (rows, features) reaches."""
    for tree in range(len(roots)):
        nodes = leaves[tree]
        nodes[:] = roots[tree]
        moved = True
        while moved:  # level by level, so that the rows' memory reads overlap
            moved = False
            for row in range(len(x)):
                node = nodes[row]
                nodes[row] = branches[node, np.int32(x[row, feature[node]] > threshold[node])]
                moved |= nodes[row] != node
