"""Extrapolated linearly implicit Euler steps, as Hairer and Wanner give them.

See Solving Ordinary Differential Equations II, section IV.9. The method suits stiff systems, and
keeps its order with an inexact Jacobian. A step is rejected if a switching function may change
sign within it. Only exports run these functions, so they may have local arrays of fixed size.
"""

import numpy as np

from hybridml.exporters.solver.placeholders import (
    CLOCK_INDEX,
    FIRST_BAND,
    FIRST_MODE,
    FIRST_STATE,
    FIRST_SWITCH,
    LONGEST_STEP,
    MEMBER_WEIGHTS,
    MODE_COUNT,
    POINT_SIZE,
    RESULT_COUNT,
    RUN_DURATION,
    STATE_COUNT,
    STATE_SCALES,
    SWITCH_COUNT,
    VECTOR_SIZE,
    WEIGHT_COUNT,
    compute_events,
    compute_initial_states,
    compute_rates,
    compute_results,
    compute_switches,
)
from hybridml.kernels.online.arrays import (
    Floats,
    MutableFloats,
    add_scaled,
    clip_value,
    copy_values,
)
from hybridml.model.kalman.algebra import fill_values, is_finite_value
from hybridml.model.kalman.layout import HAS_EVENTS, RUN_TIME, FilterParameters

STEP_TOLERANCE = 1e-10
METHOD_ORDER, MAX_ATTEMPTS = 6, 50_000


def solve_span(
    parameters: FilterParameters, member: int, start: Floats, end: Floats, outputs: MutableFloats
) -> None:
    """The filter's outputs are the first of the results."""
    results = np.zeros(RESULT_COUNT)
    solve_member(member, start, end, results)
    copy_values(outputs, results, parameters.output_count)


def solve_member(member: int, start: Floats, end: Floats, results: MutableFloats) -> None:
    """The results at the point `end`, or NaN. A state that is NaN takes its start value."""
    x = np.zeros(VECTOR_SIZE)
    values = np.zeros(STATE_COUNT)
    states, total = x[FIRST_STATE:], 0.0
    copy_values(x, start, POINT_SIZE)
    copy_values(x[POINT_SIZE:], MEMBER_WEIGHTS[member * WEIGHT_COUNT :], WEIGHT_COUNT)
    for i in range(STATE_COUNT):
        if np.isnan(states[i]):
            compute_initial_states(x, values)
            states[i] = values[i]
        total += states[i]
    if start[HAS_EVENTS] > 0:
        compute_events(x, values)
        copy_values(states, values, STATE_COUNT)
    clock_offset = x[FIRST_STATE + CLOCK_INDEX] - start[RUN_TIME]
    span = end[RUN_TIME] - start[RUN_TIME] if STATE_COUNT > 0 else 0.0
    is_solved = is_finite_value(total) and integrate_span(x, span)
    if CLOCK_INDEX >= 0:  # without rounding error, so that `t >= 4` holds on the row at 4
        x[FIRST_STATE + CLOCK_INDEX] = end[RUN_TIME] + clock_offset
    copy_values(x, end, FIRST_STATE)
    compute_results(x, results)
    for i in range(RESULT_COUNT):
        if not (is_solved and is_finite_value(results[i])):
            results[i] = np.nan


def integrate_span(x: MutableFloats, span: float) -> bool:
    """Advance the states. Returns false if they diverge, or need over MAX_ATTEMPTS steps."""
    start = np.zeros(STATE_COUNT)
    rates = np.zeros(STATE_COUNT)
    jacobian = np.zeros(STATE_COUNT * STATE_COUNT)
    extremes = np.zeros(2 * SWITCH_COUNT)
    max_step = max(LONGEST_STEP, span / 1000)
    elapsed, proposed, attempt_count, is_accepted = 0.0, max_step, 0, True
    while elapsed < span:
        step = min(proposed, span - elapsed)
        if attempt_count == MAX_ATTEMPTS or proposed < 1e-30 * max_step:
            return False
        attempt_count += 1
        if is_accepted:
            copy_values(start, x[FIRST_STATE:], STATE_COUNT)
            linearize_rates(x, start, rates, jacobian)
        error = attempt_step(x, start, rates, jacobian, step, extremes)
        # A switching function may itself jump.
        is_resolved = step < 1e-11 * RUN_DURATION or are_switches_resolved(x, extremes)
        is_accepted = is_resolved and error <= 1
        growth = 0.8 * (error + 1e-30) ** (-1 / METHOD_ORDER)
        proposed = min(step * clip_value(growth, 0.1, 4.0 if is_resolved else 0.25), max_step)
        if is_accepted:
            elapsed = span if step == span - elapsed else elapsed + step
    return True


def compute_tolerance(index: int, value: float) -> float:
    return float(STEP_TOLERANCE * (abs(value) + 1e-3 * STATE_SCALES[index]))


def evaluate_rates(x: MutableFloats, rates: MutableFloats) -> None:
    """Within a band both modes are interpolated, so that a state can slide along a switch."""
    switches, bands, corner_count = x[FIRST_SWITCH:], x[FIRST_BAND:], 1
    if MODE_COUNT > 0:
        compute_switches(x, switches)
    for k in range(MODE_COUNT):
        x[FIRST_MODE + k] = switches[k] > 0
        if switches[k] > 0 and switches[k] < bands[k]:
            corner_count *= 2
    if corner_count == 1:
        compute_rates(x, rates)
        return
    corner_rates = np.zeros(STATE_COUNT)
    fill_values(rates, 0.0, STATE_COUNT)
    for corner in range(corner_count):
        weight, bits = 1.0, corner
        for k in range(MODE_COUNT):
            if switches[k] > 0 and switches[k] < bands[k]:
                x[FIRST_MODE + k] = bits % 2
                weight *= switches[k] / bands[k] if bits % 2 == 1 else 1 - switches[k] / bands[k]
                bits //= 2
        compute_rates(x, corner_rates)
        add_scaled(rates, weight, corner_rates, STATE_COUNT)


def linearize_rates(
    x: MutableFloats, start: Floats, rates: MutableFloats, jacobian: MutableFloats
) -> None:
    """Set the bands, and the rates and their Jacobian at the states `start`."""
    base = np.zeros(SWITCH_COUNT)
    shifted = np.zeros(STATE_COUNT)
    states, switches, bands = x[FIRST_STATE:], x[FIRST_SWITCH:], x[FIRST_BAND:]
    compute_switches(x, base)
    fill_values(bands, 0.0, SWITCH_COUNT)
    for j in range(STATE_COUNT):
        states[j] += compute_tolerance(j, start[j])
        compute_switches(x, switches)
        for k in range(SWITCH_COUNT):
            bands[k] += 100 * abs(switches[k] - base[k])
        states[j] = start[j]
    evaluate_rates(x, rates)
    for j in range(STATE_COUNT):
        states[j] += compute_tolerance(j, start[j])
        evaluate_rates(x, shifted)
        for i in range(STATE_COUNT):
            slope = (shifted[i] - rates[i]) / (states[j] - start[j])
            jacobian[i * STATE_COUNT + j] = slope if is_finite_value(slope) else 0.0
        states[j] = start[j]


def invert_matrix(jacobian: Floats, step: float, matrix: MutableFloats) -> None:
    """Set the right half of `matrix` (n, 2 n) to (I − step · jacobian)⁻¹, with partial pivoting."""
    n, width = STATE_COUNT, 2 * STATE_COUNT
    for i in range(n):
        for j in range(n):
            matrix[i * width + j] = (i == j) - step * jacobian[i * n + j]
            matrix[i * width + n + j] = i == j
    for k in range(n):
        best = k
        for i in range(k + 1, n):
            if abs(matrix[i * width + k]) > abs(matrix[best * width + k]):
                best = i
        pivot = matrix[best * width + k]
        for j in range(k, width):
            item = matrix[best * width + j]
            matrix[best * width + j] = matrix[k * width + j]
            matrix[k * width + j] = item / pivot
        for i in range(n):
            if i != k and matrix[i * width + k] != 0:
                add_scaled(matrix[i * width :], -matrix[i * width + k], matrix[k * width :], width)


def attempt_step(
    x: MutableFloats,
    start: Floats,
    start_rates: Floats,
    jacobian: Floats,
    step: float,
    extremes: MutableFloats,
) -> float:
    """Set the states to the end of a step, and return its error in units of the tolerance."""
    table = np.zeros(METHOD_ORDER * STATE_COUNT)  # the changes, with the highest order first
    matrix = np.zeros(2 * STATE_COUNT * STATE_COUNT)
    rates = np.zeros(STATE_COUNT)
    n, states, error = STATE_COUNT, x[FIRST_STATE:], 0.0
    for count in range(1, METHOD_ORDER + 1):
        change = table[(count - 1) * n :]
        invert_matrix(jacobian, step / count, matrix)
        copy_values(states, start, n)
        copy_values(rates, start_rates, n)
        for substep in range(count):
            if substep > 0:
                evaluate_rates(x, rates)
            if count == METHOD_ORDER:
                record_switches(x, extremes, substep == 0)
            for i in range(n):
                slope = 0.0
                for j in range(n):
                    slope += matrix[(2 * i + 1) * n + j] * rates[j]
                change[i] += step / count * slope
                states[i] = start[i] + change[i]
        for k in range(1, count):  # the Aitken-Neville scheme
            higher, lower = table[(count - 1 - k) * n :], table[(count - k) * n :]
            for i in range(n):
                higher[i] = lower[i] + (lower[i] - higher[i]) * (count - k) / k
    for i in range(n):
        states[i] = start[i] + table[i]
        ratio = abs(table[i] - table[n + i]) / compute_tolerance(i, states[i])
        error = max(error, ratio) if is_finite_value(ratio) else np.inf
    record_switches(x, extremes, False)
    return error


def record_switches(x: MutableFloats, extremes: MutableFloats, is_first: bool) -> None:
    """Update the least and the greatest value of each switching function."""
    switches = x[FIRST_SWITCH:]
    compute_switches(x, switches)
    for k in range(SWITCH_COUNT):
        extremes[2 * k] = switches[k] if is_first else min(extremes[2 * k], switches[k])
        extremes[2 * k + 1] = switches[k] if is_first else max(extremes[2 * k + 1], switches[k])


def are_switches_resolved(x: Floats, extremes: Floats) -> bool:
    """Whether each switching function is nearly constant, or far from 0 for its variation."""
    crossing_count = 0
    for k in range(SWITCH_COUNT):
        least, greatest = extremes[2 * k], extremes[2 * k + 1]
        if greatest - least > x[FIRST_BAND + k] and greatest - least > 4 * max(least, -greatest):
            crossing_count += 1
    return crossing_count == 0
