"""The max and the mean of cyclic windows. The span doubles in each of log₂(window) passes."""

import numpy as np

from hybridml.kernels.compiled import Floats
from hybridml.kernels.compiled.functions import accumulate
from hybridml.kernels.compiled.vectors import LANES, broadcast, load, store, where_greater
from hybridml.kernels.jit import inline, inner


@inline
def reshape_scratch(scratch: Floats, rows: int, window: int) -> Floats:
    """`scratch` as lines that each hold one channel, its cyclic continuation and padding."""
    length = (rows + 2 * window + 3 * LANES) // LANES * LANES
    return scratch[: len(scratch) // length * length].reshape(len(scratch) // length, length)


@inner
def copy_cyclic(x: Floats, channel: int, rows: int, first: int, line: Floats, count: int) -> None:
    """line[0, i] = x[channel, (first + i) mod rows], for i below `count`."""
    copied_count = 0
    while copied_count < count:
        for i in range(0, min(rows - first, count - copied_count), LANES):
            store(line, 0, copied_count + i, load(x, channel, first + i))
        copied_count, first = copied_count + rows - first, 0


@inner
def compute_max_levels(lines: Floats, rows: int, window: int) -> int:
    """From the channel in line 0, fill line k with the max of 2ᵏ rows. Returns the last k."""
    span, level = 1, 0
    while span < window:
        shift = min(span, window - span)
        for i in range(0, rows + window - span + LANES, LANES):
            current, shifted = load(lines, level, i), load(lines, level, i + shift)
            store(lines, level + 1, i, where_greater(shifted, current, shifted, current))
        span, level = span + shift, level + 1
    return level


@inner
def max_forward(x: Floats, out: Floats, rows: int, window: int, scratch: Floats) -> None:
    lines = reshape_scratch(scratch, rows, window)
    for channel in range(len(x)):
        copy_cyclic(x, channel, rows, 0, lines, rows + window + LANES)
        last = compute_max_levels(lines, rows, window)
        for row in range(0, rows, LANES):
            store(out, channel, row, load(lines, last, row))


@inner
def max_backward(
    x: Floats, grad_x: Floats, grad: Floats, rows: int, window: int, scratch: Floats
) -> None:
    """Routes each gradient back through the levels to the row that held the maximum."""
    lines, padded_rows = reshape_scratch(scratch, rows, window), rows + window
    level_grad, shifted_grad, levels = lines[:1], lines[1:2], lines[2:]
    for channel in range(len(x)):
        copy_cyclic(x, channel, rows, 0, levels, padded_rows + LANES)
        for i in range(0, padded_rows, LANES):
            store(level_grad, 0, i, load(grad, channel, i) if i < rows else broadcast(0.0))
        for level in range(compute_max_levels(levels, rows, window) - 1, -1, -1):
            shift = min(1 << level, window - (1 << level))
            for i in range(0, padded_rows, LANES):
                current, shifted, upstream = (
                    load(levels, level, i),
                    load(levels, level, i + shift),
                    load(level_grad, 0, i),
                )
                store(shifted_grad, 0, i, where_greater(shifted, current, upstream, 0.0))
                store(level_grad, 0, i, where_greater(shifted, current, 0.0, upstream))
            for i in range(0, padded_rows, LANES):
                accumulate(level_grad, 0, i + shift, load(shifted_grad, 0, i))
        for i in range(padded_rows - 1, rows - 1, -1):
            level_grad[0, i - rows] += level_grad[0, i]
        add_rows(grad_x[channel], level_grad[0], rows)


@inner
def add_means(x: Floats, out: Floats, rows: int, first: int, window: int, scratch: Floats) -> None:
    """out[i] += the mean of the window that starts at row first + i. It is also its adjoint."""
    lines = reshape_scratch(scratch, rows, window)
    sums, means, share = lines[:1], lines[1:2], np.float32(1 / window)
    for channel in range(len(x)):
        copy_cyclic(x, channel, rows, first, sums, rows + window)
        span, covered = 1, 0
        while span <= window:
            if window & span:  # one span for each set bit of `window`
                for i in range(0, rows, LANES):
                    partial_mean = load(means, 0, i) if covered else broadcast(0.0)
                    store(means, 0, i, partial_mean + load(sums, 0, i + covered) * share)
                covered += span
            for i in range(0, rows + window - 2 * span if covered < window else 0, LANES):
                accumulate(sums, 0, i, load(sums, 0, i + span))
            span *= 2
        add_rows(out[channel], means[0], rows)


@inner
def add_rows(target: Floats, source: Floats, rows: int) -> None:
    """target[:rows] += source[:rows], without changing the padding."""
    for row in range(rows):
        target[row] += source[row]
