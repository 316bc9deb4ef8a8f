"""The compiled solver's loop over runs, rows and steps. It allocates no arrays."""

import math

import numpy as np

from hybridml.kernels.jit import jit_entry_point
from hybridml.physics.solver.interpreter import FALSE, TRUE, backpropagate, execute_code
from hybridml.physics.solver.jit import get_reference, inner
from hybridml.physics.solver.layout import (
    END,
    FAILED_EQUATION,
    OUTPUT,
    PEAK,
    SCRATCH,
    STATE,
    SURFACE_COUNT,
    TIME_SCALE,
    TOLERANCE,
    CodeSection,
    SolverWorkspace,
)
from hybridml.physics.solver.linear import apply_chain_rule, fill_vector
from hybridml.physics.solver.location import locate_switch
from hybridml.physics.solver.newton import INITIAL, ITERATE, LAST_SOLUTION, add_gradient
from hybridml.physics.solver.rodas import accept_step, attempt_step, linearize_rates
from hybridml.physics.solver.sliding import (
    FRACTION_GRADIENT,
    KIND,
    compute_corner_weight,
    evaluate_corner,
    evaluate_rates,
)
from hybridml.physics.solver.switching import (
    ROOT,
    cross_switch,
    hold_modes,
    record_switches,
    reset_switches,
)

# As fractions of the time between two rows:
MIN_STEP = 1e-14
STEP_AFTER_ROOT = 1e-9  # the Jacobian of a root near zero is valid over a very short step only


@jit_entry_point
def simulate_runs(
    arrays: SolverWorkspace,
    times: np.ndarray,
    inputs: np.ndarray,
    first_input: int,
    clock: int,
    edges: np.ndarray,
    restarts: np.ndarray,
    guesses: np.ndarray,
    cells: np.ndarray,
    max_steps: int,
    values: np.ndarray,
    jacobian: np.ndarray,
    failures: np.ndarray,
    roots: np.ndarray,
) -> None:
    """Fill the last four arrays, as `Program.solve` describes.

    `clock` is the index of the state for time, or −1. If there are unknowns, each row of `roots`
    gets the failed equation and then the unknowns.
    """
    workspace = get_reference(arrays)
    starts, events, outputs = workspace.starts, workspace.events, workspace.outputs
    registers, vectors, scalars = workspace.machine.registers, workspace.vectors, workspace.scalars
    n, width = workspace.sensitivity.shape
    gradients, with_sensitivity = workspace.jacobians[OUTPUT], len(jacobian) > 0
    has_switches, unknowns = len(workspace.switches) > 0, outputs.unknowns
    cell = 0
    for run in range(len(edges) - 1):
        step, clock_offset, is_running, is_linearized = math.inf, 0.0, TRUE, FALSE
        if has_switches:
            reset_switches(workspace)
        for row in range(edges[run], edges[run + 1]):
            is_first = row == edges[run]
            if is_running and n and not is_first and times[row] > times[row - 1]:
                step, remaining, failed_state, is_linearized = _integrate_span(
                    workspace, times[row] - times[row - 1], step, max_steps, is_linearized,
                    with_sensitivity,
                )  # fmt: skip
                if remaining > 0:
                    failures[run, 0], failures[run, 1] = times[row] - remaining, failed_state
                    is_running = FALSE
                if clock >= 0:  # without rounding error, so that `t >= 4` holds on the row at 4
                    vectors[STATE, clock] = times[row] + clock_offset

            is_changed = is_first
            for j in range(inputs.shape[1]):
                is_changed = is_changed or registers[first_input + j] != inputs[row, j]
            for i in range(n if len(restarts) else 0):
                is_changed = is_changed or not math.isnan(restarts[row, i])
            if has_switches and is_changed and is_running and not is_first:
                record_switches(workspace, FALSE)
            for j in range(inputs.shape[1]):
                registers[first_input + j] = inputs[row, j]
            for j in range(len(starts.unknowns) if is_first else 0):
                registers[starts.unknowns[j, ITERATE] + LAST_SOLUTION] = math.inf
            for j in range(len(unknowns)):
                if is_first or n == 0:
                    registers[unknowns[j, ITERATE] + LAST_SOLUTION] = math.inf
                if len(guesses):
                    registers[unknowns[j, ITERATE] + INITIAL] = guesses[row, j]
            if is_running:
                scalars[FAILED_EQUATION] = -1
            if is_first and n:
                fill_vector(vectors[PEAK], 0.0)
                _assign_states(starts, workspace, with_sensitivity)
            for i in range(n):
                is_restarted = len(restarts) > 0 and not math.isnan(restarts[row, i])
                if is_restarted:
                    vectors[STATE, i] = restarts[row, i]
                    fill_vector(workspace.sensitivity[i], 0.0)
                if i == clock and (is_first or is_restarted):
                    clock_offset = vectors[STATE, i] - times[row]
                if is_first and is_running and not math.isfinite(vectors[STATE, i]):
                    failures[run, 0], failures[run, 1], is_running = times[row], i, FALSE
                registers[i] = vectors[STATE, i]
            if has_switches and is_changed and is_running:
                record_switches(workspace, TRUE)
            is_linearized = is_linearized and not is_changed

            if is_running and (has_switches or len(unknowns)):
                scalars[FAILED_EQUATION] = -1
                _evaluate_outputs(outputs, workspace, cells[row], values[row])
            elif is_running:
                execute_code(outputs.code, workspace.machine, with_sensitivity)
                for j in range(values.shape[1]):
                    values[row, j] = registers[outputs.results[j]]
                for j in range(cells.shape[1]):
                    if cells[row, j]:
                        gradient = gradients[j]
                        fill_vector(gradient, 0.0)
                        backpropagate(
                            outputs.code, workspace.machine, outputs.results[j], 1.0, gradient
                        )
            for j in range(cells.shape[1]):
                if cells[row, j] and is_running:
                    apply_chain_rule(gradients[j], workspace.sensitivity)
                    for k in range(width - n):
                        jacobian[cell, k] = gradients[j, n + k]
                cell += cells[row, j]
            if len(unknowns):
                roots[row, 0] = scalars[FAILED_EQUATION]
                if is_running and scalars[FAILED_EQUATION] < 0:
                    for j in range(len(unknowns)):
                        roots[row, 1 + j] = registers[unknowns[j, ITERATE]]

            if len(events.results) and is_running and row + 1 < edges[run + 1]:
                if has_switches:
                    record_switches(workspace, FALSE)
                _assign_states(events, workspace, with_sensitivity)
                is_linearized = FALSE
                if has_switches:
                    record_switches(workspace, TRUE)


@inner
def _integrate_span(
    workspace: SolverWorkspace,
    span: float,
    step: float,
    max_steps: int,
    is_linearized: bool,
    with_sensitivity: bool,
) -> tuple[float, float, int, bool]:
    """Integrate from one row to the next, starting with the step size `step`.

    Returns the next step size, the time remaining (positive on failure), the state with the
    largest error, and whether the rates are linearized at the final state.
    """
    remaining, worst_state, has_switches = span, 0, len(workspace.switches) > 0
    truncated_step, switch = math.inf, np.int64(-1)  # set to repeat a step up to a switch
    for _ in range(max_steps):
        h = remaining if step * 1.05 >= remaining else min(step, remaining / 2)
        h = min(h, truncated_step)
        workspace.scalars[TIME_SCALE], workspace.scalars[FAILED_EQUATION] = min(step, span), -1
        if not is_linearized:
            for i in range(workspace.vectors.shape[1]):
                workspace.machine.registers[i] = workspace.vectors[STATE, i]
            linearize_rates(workspace, workspace.jacobians[END])
            if has_switches:
                hold_modes(workspace)
            is_linearized = TRUE
        error, worst_state = attempt_step(workspace, h, span)
        error /= workspace.scalars[TOLERANCE]
        if error <= 1 and has_switches:
            fraction, first_switch = locate_switch(workspace, switch)
            switch = first_switch if fraction < 1 or first_switch >= 0 else switch
            if fraction < 1:
                step, truncated_step = min(step, span), fraction * h
                continue
        growth = min(6.0, max(0.2, 0.9 / math.sqrt(math.sqrt(error))))
        if error > 1 or truncated_step == math.inf:
            step = max(step, h * growth) if growth >= 1 and h < step < math.inf else h * growth
        if error <= 1:
            remaining -= h
            accept_step(workspace, h, with_sensitivity)
            is_linearized = bool(with_sensitivity and switch < 0)
            if switch >= 0:
                cross_switch(workspace, switch)
                if workspace.switches[switch, KIND] == ROOT:
                    step = STEP_AFTER_ROOT * span
            elif has_switches and is_linearized:
                hold_modes(workspace)
        truncated_step, switch = math.inf, np.int64(-1)
        if remaining <= 0 or step <= MIN_STEP * span:
            break
    return step, remaining, worst_state, is_linearized


@inner
def _assign_states(
    section: CodeSection, workspace: SolverWorkspace, with_sensitivity: bool
) -> None:
    """Replace all states at once by the results of `section`: the starts or the events."""
    registers, gradients = workspace.machine.registers, workspace.jacobians[OUTPUT]
    evaluate_corner(section, workspace, np.int64(0), FALSE, with_sensitivity)
    for i in range(len(section.results)):
        workspace.vectors[STATE, i] = registers[section.results[i]]
        if with_sensitivity:
            fill_vector(gradients[i], 0.0)
            add_gradient(section, workspace, section.results[i], 1.0, gradients[i])
            apply_chain_rule(gradients[i], workspace.sensitivity)
    for i in range(len(section.results) if with_sensitivity else 0):
        for k in range(gradients.shape[1]):
            workspace.sensitivity[i, k] = gradients[i, k]


@inner
def _evaluate_outputs(
    outputs: CodeSection, workspace: SolverWorkspace, cells: np.ndarray, values: np.ndarray
) -> None:
    """Fill `values`, and the gradients of `cells`. While sliding, average over the corners."""
    surface_count, gradients = int(workspace.scalars[SURFACE_COUNT]), workspace.jacobians[OUTPUT]
    total_weight = 0.0
    if surface_count:
        evaluate_rates(
            workspace, workspace.vectors[SCRATCH], gradients if len(cells) else gradients[:0]
        )
    for corner in range(1 << surface_count):
        evaluate_corner(outputs, workspace, corner, FALSE, len(cells) > 0)
        weight = compute_corner_weight(workspace, corner, surface_count)
        total_weight += weight
        for j in range(len(values)):
            value = workspace.machine.registers[outputs.results[j]]
            # A running mean, which is exact for an output that is equal on all corners.
            if weight == total_weight:
                values[j] = value
            elif weight != 0:
                values[j] += weight / total_weight * (value - values[j])
            if j < len(cells) and cells[j]:
                if corner == 0:
                    fill_vector(gradients[j], 0.0)
                add_gradient(outputs, workspace, outputs.results[j], weight, gradients[j])
                for surface in range(surface_count):
                    factor = value * compute_corner_weight(workspace, corner, surface)
                    fraction_gradient = workspace.surface_gradients[FRACTION_GRADIENT, surface]
                    for k in range(len(fraction_gradient)):
                        gradients[j, k] += factor * fraction_gradient[k]
