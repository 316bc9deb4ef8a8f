"""Moves an estimate from row to row. Jacobians are forward differences of the first member."""

import numpy as np

from hybridml.kernels.online.arrays import Floats, MutableFloats, copy_values
from hybridml.model.kalman.algebra import (
    add_noise,
    fill_values,
    is_finite_value,
    transform_covariance,
)
from hybridml.model.kalman.layout import (
    FIRST_POINT_INPUT,
    HAS_EVENTS,
    RUN_TIME,
    FilterParameters,
    FilterState,
)

RELATIVE_STEP = 1e-4  # of a forward difference
MAX_SUBSTEPS = 200  # into which the time between two rows is divided


def solve_span(
    parameters: FilterParameters, member: int, start: Floats, end: Floats, outputs: MutableFloats
) -> None:
    """Set the member's outputs at the point `end`, from the states at the point `start`.

    A state that is NaN takes its start value. The outputs are NaN if the equations fail.
    """
    raise NotImplementedError("the compiled filter and each export replace this function")


def compute_constant(
    parameters: FilterParameters, member: int, index: int, vector: Floats
) -> float:
    fitted, deviation = parameters.constants[member, index], vector[parameters.state_count + index]
    is_logarithmic = parameters.is_logarithmic[index] > 0
    return float(fitted * np.exp(deviation) if is_logarithmic else fitted + deviation)


def solve_vector(
    parameters: FilterParameters,
    state: FilterState,
    member: int,
    vector: Floats,
    outputs: MutableFloats,
) -> None:
    """Solve between `state.points`, with the states and the constants of the filter's `vector`."""
    start, end = state.points[0], state.points[1]
    first, count = FIRST_POINT_INPUT + parameters.input_count, len(parameters.is_logarithmic)
    for i in range(count):
        start[first + i] = compute_constant(parameters, member, i, vector)
        end[first + i] = start[first + i]
    copy_values(start[first + count :], vector, parameters.state_count)
    solve_span(parameters, member, start, end, outputs)


def set_point(
    parameters: FilterParameters, point: MutableFloats, row: Floats, has_events: float
) -> None:
    point[RUN_TIME], point[HAS_EVENTS] = row[RUN_TIME], has_events
    copy_values(point[FIRST_POINT_INPUT:], row[parameters.first_input :], parameters.input_count)


def differentiate_outputs(
    parameters: FilterParameters, state: FilterState, vector: Floats, index: int
) -> None:
    """Set the second of `state.solutions` to the derivatives of the first in `vector[index]`."""
    shifted, base, slopes = state.vectors[0], state.solutions[0], state.solutions[1]
    copy_values(shifted, vector, parameters.size)
    step = RELATIVE_STEP * (abs(vector[index]) + parameters.step_floors[index])
    shifted[index] += step
    solve_vector(parameters, state, 0, shifted, slopes)
    for i in range(parameters.output_count):
        slope = (slopes[i] - base[i]) / step
        slopes[i] = slope if is_finite_value(slope) else 0.0


def compute_jacobian(parameters: FilterParameters, state: FilterState, vector: Floats) -> None:
    """`state.jacobian` of the solution between `state.points`, in which disturbances are held."""
    n = parameters.size
    fill_values(state.jacobian, 0.0, n * n)
    for i in range(n):
        state.jacobian[i * n + i] = 1.0
    if parameters.state_count > 0:
        solve_vector(parameters, state, 0, vector, state.solutions[0])
        for j in range(len(parameters.step_floors)):
            differentiate_outputs(parameters, state, vector, j)
            for i in range(parameters.state_count):
                state.jacobian[i * n + j] = state.solutions[1, parameters.state_indices[i]]


def relax_disturbances(
    parameters: FilterParameters, values: MutableFloats, stride: int, decay: float
) -> None:
    """Move each disturbance, in a vector with `stride`, by the fraction `decay` to its level."""
    count = (parameters.size - parameters.state_count) // 2
    for i in range(parameters.state_count, parameters.state_count + count):
        values[i * stride] -= decay * (values[i * stride] - values[(i + count) * stride])


def add_level_columns(
    parameters: FilterParameters, state: FilterState, own_weight: float, level_weight: float
) -> None:
    """Multiply `state.jacobian` from the right by a map that mixes levels into disturbances."""
    n, count = parameters.size, (parameters.size - parameters.state_count) // 2
    for i in range(n):
        line = state.jacobian[i * n + parameters.state_count :]
        for j in range(count):
            line[j + count] += level_weight * line[j]
            line[j] *= own_weight


def copy_free_run(
    parameters: FilterParameters, row: Floats, member: int, mean: MutableFloats
) -> None:
    fill_values(mean, 0.0, parameters.size)
    free_states = row[parameters.first_free_state + member * parameters.state_count :]
    copy_values(mean, free_states, parameters.state_count)


def start_estimate(
    parameters: FilterParameters, state: FilterState, row: Floats, estimate: MutableFloats
) -> None:
    """The prior on a run's first row. A disturbance is its level plus an independent deviation."""
    n, vector = parameters.size, state.vectors[1]
    fill_values(estimate, 0.0, parameters.estimate_size)
    fill_values(estimate[parameters.first_time :], row[RUN_TIME], parameters.target_count)
    for member in range(parameters.member_count):
        copy_free_run(parameters, row, member, estimate[member * n :])
    copy_values(vector, estimate, n)
    fill_values(vector, np.nan, parameters.state_count)
    for k in range(2):
        set_point(parameters, state.points[k], row, 0.0)
    compute_jacobian(parameters, state, vector)  # it carries the constants into the start values
    for i in range(parameters.state_count):
        state.jacobian[i * n + i] = 1.0
    add_level_columns(parameters, state, 1.0, 1.0)
    add_noise(parameters, parameters.initial_noise[0], parameters.initial_noise[1], estimate, 1.0)
    transform_covariance(state, estimate[parameters.first_covariance :], n)
    observe_estimate(parameters, state, row, estimate)


def observe_estimate(
    parameters: FilterParameters, state: FilterState, row: Floats, estimate: MutableFloats
) -> None:
    """Set the estimate's outputs and gradients from its means."""
    n, first_bias = parameters.size, len(parameters.step_floors)
    slopes = estimate[parameters.first_slope :]
    for k in range(2):
        set_point(parameters, state.points[k], row, 0.0)
    for member in range(parameters.member_count):
        outputs = estimate[parameters.first_output + member * parameters.output_count :]
        solve_vector(parameters, state, member, estimate[member * n :], outputs)
        if member == 0:
            copy_values(state.solutions[0], outputs, parameters.output_count)
        for target in range(parameters.target_count):
            outputs[target] += estimate[member * n + first_bias + target]
            slopes[target * n + first_bias + target] = 1.0
    for j in range(first_bias):
        differentiate_outputs(parameters, state, estimate, j)
        for target in range(parameters.target_count):
            slopes[target * n + j] = state.solutions[1, target]


def propagate_estimate(
    parameters: FilterParameters,
    state: FilterState,
    start: Floats,
    end: Floats,
    estimate: MutableFloats,
) -> None:
    """One step of the means and the covariance, with half of the relaxation and noise on each side.

    A member whose equations fail rejoins the free run.
    """
    n, duration = parameters.size, end[RUN_TIME] - start[RUN_TIME]
    decay, outputs = 1 - np.exp(-duration / 2 / parameters.relaxation_time), state.solutions[0]
    absolute, relative = parameters.process_noise[0], parameters.process_noise[1]
    set_point(parameters, state.points[0], start, start[HAS_EVENTS])
    set_point(parameters, state.points[1], end, 0.0)
    add_noise(parameters, absolute, relative, estimate, duration / 2)
    for member in range(parameters.member_count):
        mean, total = estimate[member * n :], 0.0
        relax_disturbances(parameters, mean, 1, decay)
        if member == 0:
            compute_jacobian(parameters, state, mean)
        elif parameters.state_count > 0:
            solve_vector(parameters, state, member, mean, outputs)
        relax_disturbances(parameters, mean, 1, decay)
        for i in range(parameters.state_count):
            mean[i] = outputs[parameters.state_indices[i]]
        for i in range(n):
            total += mean[i]
        if not is_finite_value(total):
            copy_free_run(parameters, end, member, mean)
    add_level_columns(parameters, state, 1 - decay, decay)
    for j in range(n):
        relax_disturbances(parameters, state.jacobian[j:], n, decay)
    transform_covariance(state, estimate[parameters.first_covariance :], n)
    add_noise(parameters, absolute, relative, estimate, duration / 2)


def count_substeps(span: float, step: float) -> int:
    """A long span is divided, so that the result barely depends on the spacing of the rows."""
    return int(max(min(np.rint(span / step), MAX_SUBSTEPS), 1))


def advance_estimate(
    parameters: FilterParameters,
    state: FilterState,
    start: Floats,
    end: Floats,
    estimate: MutableFloats,
) -> None:
    """Move the estimate from the row `start` to the row `end`."""
    span, before, after = end[RUN_TIME] - start[RUN_TIME], state.substeps[0], state.substeps[1]
    count = count_substeps(span, parameters.step)
    copy_values(before, start, parameters.row_size)
    copy_values(after, start, parameters.row_size)
    for k in range(1, count):
        after[RUN_TIME] = start[RUN_TIME] + k * (span / count)
        propagate_estimate(parameters, state, before, after, estimate)
        before[RUN_TIME], before[HAS_EVENTS] = after[RUN_TIME], 0.0
    propagate_estimate(parameters, state, before, end, estimate)
    observe_estimate(parameters, state, end, estimate)
