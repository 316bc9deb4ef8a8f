"""Searches in sorted values and in decision trees."""

import sys
from contextlib import suppress

import torch
from torch import Tensor

from hybridml.kernels.dispatch import CompilationError, run_kernel, supports_kernels

# Below this many (row, tree) pairs, loading the kernel takes longer than it saves.
MIN_COMPILED_VISITS = 200_000


def count_smaller_values(ascending: Tensor, values: Tensor) -> Tensor:
    """How many of `ascending` (knots,) are strictly below each of `values` (rows,)."""
    if torch.compiler.is_exporting():
        return count_below_by_bisection(ascending, values)
    return torch.searchsorted(ascending, values.contiguous())


def count_below_by_bisection(ascending: Tensor, values: Tensor) -> Tensor:
    """`count_smaller_values` as a bisection of fixed depth, since ONNX has no sorted search."""
    depth = len(ascending).bit_length()
    padded = torch.cat([ascending, ascending.new_full((2**depth - len(ascending),), torch.inf)])
    count = torch.zeros_like(values, dtype=torch.long)
    for level in reversed(range(depth)):
        # Shifting the table, which export folds into a constant, saves a node on each level.
        below = padded[2**level - 1 :].index_select(0, count) < values
        count = torch.where(below, count + 2**level, count)
    return count


def find_leaves(
    x: Tensor, roots: Tensor, feature: Tensor, threshold: Tensor, branches: Tensor, depth: int
) -> Tensor:
    """The leaf (trees, rows) that each row of x (rows, features) reaches.

    Node i sends a row to branches[i, x[feature[i]] > threshold[i]]. A leaf points to itself.
    """
    is_traced = type(x) is not Tensor or x.requires_grad  # by an exporter or by autograd
    min_visits = 0 if "hybridml.kernels.compiled.trees" in sys.modules else MIN_COMPILED_VISITS
    if not is_traced and supports_kernels(x) and len(x) * len(roots) >= min_visits:
        leaves = torch.empty(len(roots), len(x), dtype=torch.int32)
        arrays = (t.contiguous().numpy() for t in (x, roots, feature, threshold, branches))
        with suppress(CompilationError):
            run_kernel("trees", "traverse_trees", *arrays, leaves.numpy())
            return leaves
    nodes = roots.long()[:, None].expand(-1, x.shape[0])
    for _ in range(depth):
        right = x.T.gather(0, feature[nodes].long()) > threshold[nodes]
        nodes = branches.flatten()[2 * nodes + right.long()].long()
    return nodes
