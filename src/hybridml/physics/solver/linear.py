"""Dense linear algebra on small preallocated arrays."""

import numpy as np

from hybridml.physics.solver.jit import inner


@inner
def solve_in_place(matrix: np.ndarray, row_count: int, column_count: int) -> None:
    """Gauss-Jordan with pivoting: in the corner [M | B] of `matrix`, replace B by M⁻¹B."""
    for i in range(row_count):
        pivot = i
        columns = range(np.uint64(i), np.uint64(column_count))  # unsigned, so that it vectorises
        for j in range(i + 1, row_count):
            if abs(matrix[j, i]) > abs(matrix[pivot, i]):
                pivot = j
        if pivot != i:
            for k in columns:
                matrix[i, k], matrix[pivot, k] = matrix[pivot, k], matrix[i, k]
        scale = 1 / matrix[i, i]
        for k in columns:
            matrix[i, k] *= scale
        for j in range(row_count):
            factor = matrix[j, i]
            if j != i and factor != 0:
                for k in columns:
                    matrix[j, k] -= factor * matrix[i, k]


@inner
def fill_vector(vector: np.ndarray, value: float) -> None:
    for i in range(len(vector)):
        vector[i] = value


@inner
def compute_dot(a: np.ndarray, b: np.ndarray) -> float:
    """The dot product over the length of the shorter vector."""
    total = 0.0
    for i in range(min(len(a), len(b))):
        total += a[i] * b[i]
    return total


@inner
def apply_chain_rule(gradient: np.ndarray, sensitivity: np.ndarray) -> None:
    """Add the dependence through the states to the parameters' entries of `gradient`."""
    state_count, width = sensitivity.shape
    for i in range(state_count):
        factor = gradient[i]
        if factor != 0:
            for k in range(np.uint64(state_count), np.uint64(width)):
                gradient[k] += factor * sensitivity[i, k]
