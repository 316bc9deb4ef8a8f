"""The step functions as numba compiles them. Importing this module loads numba."""

import inspect
from functools import cache
from typing import Any

import numpy as np
from numba.extending import register_jitable

from hybridml.kernels.jit import OPTIONS, Kernel, jit_entry_point
from hybridml.kernels.online import (
    arrays,
    feedback,
    history,
    operation,
    records,
    regression,
    screening,
)
from hybridml.kernels.online.arrays import FIRST_SLOT, LENGTH

FASTMATH = {"contract", "reassoc", "nsz"}  # sums may be reordered, and NaN still propagates

for _module in (arrays, history, operation, regression, screening, records, feedback):
    for _function in vars(_module).values():
        if inspect.isfunction(_function) and _function.__module__ == _module.__name__:
            # Reordered sums could make a covariance asymmetric, which forgetting would amplify.
            _flags = {"contract"} if _function is regression.apply_deferred_updates else FASTMATH
            register_jitable(fastmath=_flags, **OPTIONS)(_function)


@cache
def compile_row_loop(function: Kernel) -> Kernel:
    """A step over (rows, inputs). It returns the row count at which a ring buffer is full, or 0."""

    def run_rows(parameters: Any, state: Any, inputs: np.ndarray, outputs: np.ndarray) -> int:
        for row in range(len(inputs)):
            if function(parameters, state, inputs[row], outputs[row]):
                return row + 1
        return 0

    run_rows.__qualname__ = function.__name__
    return jit_entry_point(run_rows)


@jit_entry_point
def add_measurement(*arguments: Any) -> int:
    return records.add_measurement(*arguments)


@jit_entry_point
def compute_table_windows(
    parameters: history.HistoryParameters,
    state: history.HistoryState,
    starts: np.ndarray,
    rows: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
) -> None:
    """The windows of some `rows` of a table, all of which is in the buffer of `state`."""
    for i in range(len(rows)):
        start = starts[rows[i]]
        state.buffer_ring[FIRST_SLOT], state.buffer_ring[LENGTH] = start, rows[i] - start + 1
        variances[i] = history.compute_windows(parameters, state, means[i])
