"""A dense layer, from matrix products whose tiles of 4 by 3 vectors stay in registers.

Indices past the edge of the matrix are clamped to the last one, so no remainder loop is needed.
"""

from typing import Any

import numpy as np

from hybridml.kernels.compiled import Floats
from hybridml.kernels.compiled.functions import apply_activation, backpropagate_activation
from hybridml.kernels.compiled.vectors import (
    LANES,
    Vector,
    add_lane_sums,
    broadcast,
    load,
    store,
    sum_lanes,
)
from hybridml.kernels.jit import inline, inner

BLOCK_ROWS = 192  # a block stays in the cache for a whole layer

VectorTriple = tuple[Vector, Vector, Vector]
Indices = tuple[Any, ...]


@inner
def clamp_four_indices(first: int, count: int) -> Indices:
    """They are unsigned, so that numba does not test them for wraparound."""
    last, index = np.uint64(count - 1), np.uint64
    return (
        index(first),
        min(index(first + 1), last),
        min(index(first + 2), last),
        min(index(first + 3), last),
    )


@inner
def load_three_vectors(matrix: Floats, row: int, columns: Indices) -> VectorTriple:
    first, second, third = columns
    return load(matrix, row, first), load(matrix, row, second), load(matrix, row, third)


@inner
def store_three_vectors(matrix: Floats, row: int, columns: Indices, vectors: VectorTriple) -> None:
    store(matrix, row, columns[0], vectors[0])
    store(matrix, row, columns[1], vectors[1])
    store(matrix, row, columns[2], vectors[2])


@inner
def multiply_add(sums: VectorTriple, a: Vector, b: VectorTriple) -> VectorTriple:
    return sums[0] + a * b[0], sums[1] + a * b[1], sums[2] + a * b[2]


@inner
def multiply_matrices(
    a: Floats, b: Floats, out: Floats, start: int, stop: int, accumulates: bool
) -> None:
    """out = a·b, or with `accumulates` out += a·b, in the columns from `start` to `stop`."""
    last_column = (stop - 1) // LANES * LANES
    for first in range(0, len(a), 4):
        i, j, k, m = clamp_four_indices(first, len(a))
        for column in range(start, stop, 3 * LANES):
            columns = column, min(column + LANES, last_column), min(column + 2 * LANES, last_column)
            sums_i = sums_j = sums_k = sums_m = broadcast(0.0), broadcast(0.0), broadcast(0.0)
            if accumulates:
                sums_i = load_three_vectors(out, i, columns)
                sums_j = load_three_vectors(out, j, columns)
                sums_k = load_three_vectors(out, k, columns)
                sums_m = load_three_vectors(out, m, columns)
            for n in range(len(b)):
                factors = load_three_vectors(b, np.uint64(n), columns)
                sums_i = multiply_add(sums_i, broadcast(a[i, n]), factors)
                sums_j = multiply_add(sums_j, broadcast(a[j, n]), factors)
                sums_k = multiply_add(sums_k, broadcast(a[k, n]), factors)
                sums_m = multiply_add(sums_m, broadcast(a[m, n]), factors)
            store_three_vectors(out, i, columns, sums_i)
            store_three_vectors(out, j, columns, sums_j)
            store_three_vectors(out, k, columns, sums_k)
            store_three_vectors(out, m, columns, sums_m)


@inner
def add_inner_products(a: Floats, b: Floats, out: Floats, start: int, stop: int) -> None:
    """out += a·bᵀ, over the columns of a and b from `start` to `stop`. `out` is row-major."""
    for first_b in range(0, len(b), 4):
        i, j, k, m = clamp_four_indices(first_b, len(b))
        for first_a in range(0, len(a), 3):
            p, q, r, _ = clamp_four_indices(first_a, len(a))
            sums_i = sums_j = sums_k = sums_m = broadcast(0.0), broadcast(0.0), broadcast(0.0)
            for column in range(start, stop, LANES):
                factors = load(a, p, column), load(a, q, column), load(a, r, column)
                sums_i = multiply_add(sums_i, load(b, i, column), factors)
                sums_j = multiply_add(sums_j, load(b, j, column), factors)
                sums_k = multiply_add(sums_k, load(b, k, column), factors)
                sums_m = multiply_add(sums_m, load(b, m, column), factors)
            add_lane_sums(out, p, i, (sums_i[0], sums_j[0], sums_k[0], sums_m[0]))
            if q != p:
                add_lane_sums(out, q, i, (sums_i[1], sums_j[1], sums_k[1], sums_m[1]))
            if r != q:
                add_lane_sums(out, r, i, (sums_i[2], sums_j[2], sums_k[2], sums_m[2]))


@inner
def multiply_row(a: Floats, b: Floats, out: Floats, start: int, stop: int) -> None:
    """`multiply_matrices` for an a of one row, which would fill only a quarter of each tile."""
    last_column = (stop - 1) // LANES * LANES
    for column in range(start, stop, 3 * LANES):
        columns = column, min(column + LANES, last_column), min(column + 2 * LANES, last_column)
        sums = broadcast(0.0), broadcast(0.0), broadcast(0.0)
        for n in range(len(b)):
            sums = multiply_add(sums, broadcast(a[0, n]), load_three_vectors(b, n, columns))
        store_three_vectors(out, 0, columns, sums)


@inner
def backpropagate_row(
    weight: Floats,
    x: Floats,
    grad_weight: Floats,
    grad_x: Floats,
    grad: Floats,
    start: int,
    stop: int,
    accumulates: bool,
) -> None:
    """Both products of `dense_backward` for a layer with one output."""
    for n in range(len(x)):
        total = broadcast(0.0)
        for column in range(start, stop, LANES):
            total += load(grad, 0, column) * load(x, n, column)
        grad_weight[0, n] += sum_lanes(total)
    for n in range(len(grad_x)):
        factor = weight[0, len(x) - len(grad_x) + n]
        for column in range(start, stop, LANES):
            previous = load(grad_x, n, column) if accumulates else broadcast(0.0)
            store(grad_x, n, column, previous + load(grad, 0, column) * factor)


@inline
def split_weights(packed: Floats, fan_out: int, fan_in: int) -> tuple[Floats, Floats]:
    """A layer's weight (fan_out, fan_in) and its bias."""
    return packed[: fan_out * fan_in].reshape(fan_out, fan_in), packed[fan_out * fan_in :]


@inner
def dense_forward(
    x: Floats, packed: Floats, out: Floats, rows: int, activation: int, has_bias: int
) -> None:
    weight, bias = split_weights(packed, len(out), len(x))
    for start in range(0, rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, rows)
        if len(out) == 1:
            multiply_row(weight, x, out, start, stop)
        else:
            multiply_matrices(weight, x, out, start, stop, False)
        for unit in range(len(out)):
            offset = bias[unit] if has_bias else np.float32(0)
            for row in range(start, stop, LANES):
                store(out, unit, row, apply_activation(load(out, unit, row) + offset, activation))


@inner
def dense_backward(
    x: Floats,
    packed: Floats,
    out: Floats,
    grad_x: Floats,
    grad_packed: Floats,
    grad: Floats,
    rows: int,
    activation: int,
    has_bias: int,
    accumulates: bool,
) -> None:
    """Overwrites `grad`. Sets or `accumulates` `grad_x`, the gradient of x's last channels."""
    weight, _ = split_weights(packed, len(out), len(x))
    grad_weight, grad_bias = split_weights(grad_packed, len(out), len(x))
    for start in range(0, rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, rows)
        for unit in range(len(out)):
            bias_sum = broadcast(0.0)
            for row in range(start, stop, LANES):
                delta = backpropagate_activation(
                    load(grad, unit, row), load(out, unit, row), activation
                )
                store(grad, unit, row, delta)
                bias_sum += delta
            if has_bias:
                grad_bias[unit] += sum_lanes(bias_sum)
        if len(out) == 1:
            backpropagate_row(weight, x, grad_weight, grad_x, grad, start, stop, accumulates)
            continue
        add_inner_products(grad, x, grad_weight, start, stop)
        multiply_matrices(weight.T[len(x) - len(grad_x) :], grad, grad_x, start, stop, accumulates)
