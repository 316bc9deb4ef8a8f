"""The filter as numba compiles it, with the package's solver. Importing this module loads numba."""

import inspect
import zlib
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from hybridml.kernels.jit import Kernel, jit_entry_point
from hybridml.kernels.online import arrays
from hybridml.kernels.online.step import import_compiled
from hybridml.model.kalman import algebra, buffer, transition
from hybridml.model.kalman.equations import Equations
from hybridml.model.kalman.layout import HAS_EVENTS, RUN_TIME, FilterParameters, FilterState
from hybridml.physics.solver.integrator import simulate_runs
from hybridml.physics.solver.jit import (
    INNER_OPTIONS,
    call_address,
    get_address,
    get_reference,
    register_inner,
)
from hybridml.physics.solver.program import SpanArguments

import_compiled()  # it registers the functions of `arrays`
for _module in (algebra, transition, buffer):
    for _function in vars(_module).values():
        is_own = inspect.isfunction(_function) and _function.__module__ == _module.__name__
        if is_own and _function is not transition.solve_span:
            register_inner(_function)


class Solver(NamedTuple):
    """It is called by its address, since linking would compile the whole solver again."""

    address: int
    arguments: tuple[Any, ...]  # of `simulate_runs`
    span: SpanArguments  # the same by name
    weights: np.ndarray  # (members, weights)


_addresses: list[int] = []


def create_solver(equations: Equations, tolerance: float) -> Solver:
    input_count = 1 + len(equations.inputs) + len(equations.constant_names)
    span = equations.program.create_span_arguments(equations.weights[0], input_count, tolerance)
    if not _addresses:  # all programs have the same types
        _addresses.append(get_address(simulate_runs, span))
    return Solver(_addresses[0], tuple(span), span, equations.weights)


@overload(transition.solve_span, jit_options=INNER_OPTIONS, strict=False)  # type: ignore[arg-type]
def _overload_solve_span(*_types: Any) -> Kernel:
    def solve_span(parameters: Any, member: int, start: Any, end: Any, outputs: Any) -> None:
        solver = parameters.solver
        span, weights = solver.span, solver.weights[member]
        count = span.inputs.shape[1]
        span.times[0], span.times[1] = start[RUN_TIME], end[RUN_TIME]
        arrays.copy_values(span.inputs[0], start[HAS_EVENTS:], count)
        arrays.copy_values(span.inputs[1], end[HAS_EVENTS:], count)
        arrays.copy_values(span.restarts[0], start[HAS_EVENTS + count :], parameters.state_count)
        arrays.copy_values(span.workspace.machine.weights, weights, len(weights))
        algebra.fill_values(span.outputs[1], np.nan, parameters.output_count)
        call_address(solver.address, solver.arguments)
        arrays.copy_values(outputs, span.outputs[1], parameters.output_count)

    return solve_span


def _compile_entry_point(function: Kernel) -> Kernel:
    """The cache key covers this directory, and must cover `arrays` too."""
    function.__qualname__ += f"_{zlib.crc32(inspect.getsource(arrays).encode()):x}"
    return jit_entry_point(function)


@_compile_entry_point
def run_rows(
    parameters: FilterParameters, state: FilterState, rows: np.ndarray, outputs: np.ndarray
) -> int:
    """As `compile_row_loop` gives it for `advance_filter`."""
    parameters_reference, state_reference = get_reference(parameters), get_reference(state)
    for index in range(len(rows)):
        if buffer.advance_filter(
            parameters_reference, state_reference, rows[index], outputs[index]
        ):
            return index + 1
    return 0


@_compile_entry_point
def add_sample(state: FilterState, arguments: tuple[Any, ...]) -> int:
    return buffer.add_sample(get_reference(state), *arguments)


@_compile_entry_point
def linearize_rows(
    all_parameters: FilterParameters,
    all_state: FilterState,
    rows: np.ndarray,
    estimates: np.ndarray,
    updated: np.ndarray,
    jacobians: np.ndarray,
) -> None:
    """Fill each row's estimate before and after its due samples, and its step's Jacobian."""
    parameters, state = get_reference(all_parameters), get_reference(all_state)
    for k in range(len(rows)):
        if k == 0:
            transition.start_estimate(parameters, state, rows[k], estimates[k])
        else:
            arrays.copy_values(estimates[k], updated[k - 1], parameters.estimate_size)
            transition.advance_estimate(parameters, state, rows[k - 1], rows[k], estimates[k])
        arrays.copy_values(jacobians[k], state.jacobian, len(state.jacobian))
        arrays.copy_values(updated[k], estimates[k], parameters.estimate_size)
        algebra.apply_samples(parameters, state, rows[k], updated[k])
