"""The recurrence h(i) = σ(drive(i) + h(i−1)·W). It runs on a transposed copy, a row at a time."""

import numpy as np

from hybridml.kernels.compiled import Floats
from hybridml.kernels.compiled.functions import add_scaled, clear_channels, flush_to_zero, sigmoid
from hybridml.kernels.compiled.layers import add_inner_products, multiply_matrices
from hybridml.kernels.compiled.vectors import LANES, Vector, broadcast, load, store, transpose_tile
from hybridml.kernels.jit import inline, inner


@inner
def transpose_matrix(source: Floats, target: Floats) -> None:
    for row in range(0, len(source), LANES):
        for column in range(0, len(target), LANES):
            transpose_tile(source, target, row, column)


@inline
def partition_scratch(scratch: Floats, width: int, rows: int) -> tuple[Floats, Floats, Floats]:
    """A zeroed matrix for W, and two sequences (rows, width), all padded to the vector length."""
    units, length = width + -width % LANES, rows + -rows % LANES
    lines = scratch[: (units + 2 * length) * units].reshape(units + 2 * length, units)
    clear_channels(lines[:units], units)
    return lines[:units], lines[units : units + length], lines[units + length :]


@inner
def multiply_state(sequence: Floats, row: int, matrix: Floats, unit: int) -> Vector:
    """sequence[row]·matrix, from column `unit`. Four accumulators shorten the dependency chain."""
    a = b = c = d = broadcast(0.0)
    for i in range(0, len(matrix), 4):
        a += sequence[row, i] * load(matrix, i, unit)
        b += sequence[row, i + 1] * load(matrix, i + 1, unit)
        c += sequence[row, i + 2] * load(matrix, i + 2, unit)
        d += sequence[row, i + 3] * load(matrix, i + 3, unit)
    return (a + b) + (c + d)


@inner
def scan_forward(drive: Floats, weight: Floats, out: Floats, rows: int, scratch: Floats) -> None:
    width = len(drive)
    matrix, states, _ = partition_scratch(scratch, width, rows)
    for i in range(width):
        for j in range(width):
            matrix[i, j] = weight[i * width + j]
    transpose_matrix(drive, states)
    for row in range(rows):
        for unit in range(0, width, LANES):
            from_previous = multiply_state(states, row - 1, matrix, unit) if row else broadcast(0.0)
            store(states, row, unit, sigmoid(load(states, row, unit) + from_previous))
    transpose_matrix(states, out)


@inner
def scan_backward(
    weight: Floats,
    out: Floats,
    grad_drive: Floats,
    grad_weight: Floats,
    grad: Floats,
    rows: int,
    scratch: Floats,
) -> None:
    """Overwrites `grad`."""
    width = len(out)
    matrix, states, deltas = partition_scratch(scratch, width, rows)
    for i in range(width):
        for j in range(width):
            matrix[j, i] = weight[i * width + j]
    transpose_matrix(out, states)
    transpose_matrix(grad, deltas)
    for row in range(rows - 1, -1, -1):
        for unit in range(0, width, LANES):
            from_next = (
                multiply_state(deltas, row + 1, matrix, unit) if row + 1 < rows else broadcast(0.0)
            )
            h = load(states, row, unit)
            store(
                deltas,
                row,
                unit,
                flush_to_zero((load(deltas, row, unit) + from_next) * (h - h * h)),
            )
    transpose_matrix(deltas, grad)
    add_scaled(grad_drive, grad, np.float32(1), rows, True)
    multiply_matrices(out, deltas[1:rows], matrix, 0, width, False)
    for i in range(width):
        for j in range(width):
            grad_weight[i * width + j] += matrix[i, j]


@inner
def carry_forward(drive: Floats, state: Floats, weight: Floats, out: Floats, rows: int) -> None:
    """drive + state·W: one time step, in which each row is a separate sequence."""
    matrix = weight[: len(out) ** 2].reshape(len(out), len(out))
    multiply_matrices(matrix.T, state, out, 0, rows, False)
    add_scaled(out, drive, np.float32(1), rows, True)


@inner
def carry_backward(
    state: Floats,
    weight: Floats,
    grad_drive: Floats,
    grad_state: Floats,
    grad_weight: Floats,
    grad: Floats,
    rows: int,
) -> None:
    width = len(state)
    add_scaled(grad_drive, grad, np.float32(1), rows, True)
    multiply_matrices(weight[: width**2].reshape(width, width), grad, grad_state, 0, rows, True)
    add_inner_products(state, grad, grad_weight[: width**2].reshape(width, width), 0, rows)
