"""One member's forward pass over independent rows, one tile at a time."""

from typing import Any

from hybridml.kernels.compiled import Floats, Integers
from hybridml.kernels.compiled.passes import run_forward_pass
from hybridml.kernels.compiled.recurrence import transpose_matrix
from hybridml.kernels.compiled.vectors import LANES, prefetch
from hybridml.kernels.jit import jit_entry_point

PREFETCH_ROWS = 4  # the table is accessed randomly, and can exceed the cache


@jit_entry_point
def predict_rows(
    tape: Any,
    member: int,
    weights: Floats,
    x: Floats,
    table: Floats,
    left: Integers,
    fraction: Floats,
    tile: Floats,
    values: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    """Fill `out` (rows,). `tile` (tile rows, padded channels) is a buffer for the inputs.

    A row's input is its features in x (rows, n), followed by the interpolation at `fraction`
    between the entries `left` and `left` + 1 of `table` (entries, members, channels).
    """
    features, channels = x.shape[1], table.shape[2]
    for start in range(0, len(x), len(tile)):
        count = min(len(tile), len(x) - start)
        for row in range(start, start + count):
            next_entry = left[min(row + PREFETCH_ROWS, len(x) - 1)]
            for i in range(0, channels, LANES):
                prefetch(table[next_entry], member, i)
                prefetch(table[next_entry + 1], member, i)
            features_out, looked_up = tile[row - start], tile[row - start, features:]
            lower, upper, weight = (
                table[left[row], member],
                table[left[row] + 1, member],
                fraction[row],
            )
            for i in range(features):
                features_out[i] = x[row, i]
            for i in range(channels):
                looked_up[i] = lower[i] + weight * (upper[i] - lower[i])
        transpose_matrix(tile[:count], values[: features + channels])
        run_forward_pass(tape, weights, values, scratch, count)
        for i in range(count):
            out[start + i] = values[-1, i]
