"""One step of the states and their sensitivities.

The states use Rodas4, the L-stable Rosenbrock method of order 4 of Hairer and Wanner, which has
an error estimate and needs no iteration on stiff equations. Their sensitivities S obey the linear
equation S' = (∂f/∂x) S + ∂f/∂θ, and take the same steps by the two-stage Radau IIA method.
"""

import math

import numpy as np

from hybridml.physics.solver.interpreter import FALSE, TRUE, backpropagate, execute_code
from hybridml.physics.solver.jit import inner
from hybridml.physics.solver.layout import (
    END,
    PEAK,
    RATE,
    RATE_MAGNITUDE,
    SCRATCH,
    STATE,
    SURFACE_COUNT,
    THIRD,
    TRIAL_RATE,
    SolverWorkspace,
)
from hybridml.physics.solver.linear import fill_vector, solve_in_place
from hybridml.physics.solver.sliding import FUNCTION, MARGIN, MODE, MODE_REGISTER, evaluate_rates

GAMMA = 0.25
_LAST = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950]
A = np.array(
    [
        [0, 0, 0, 0, 0, 0],
        [1.544, 0, 0, 0, 0, 0],
        [0.9466785280815826, 0.2557011698983284, 0, 0, 0, 0],
        [3.314825187068521, 2.896124015972201, 0.9986419139977817, 0, 0, 0],
        [*_LAST, 0, 0],
        [*_LAST, 1, 0],
        [*_LAST, 1, 1],  # the end of the step; the last stage is its error estimate
    ]
)
C = np.zeros((6, 5))
C[1, :1] = -5.6688
C[2, :2] = -2.430093356833875, -0.2063599157091915
C[3, :3] = -0.1073529058151375, -9.594562251023355, -20.47028614809616
C[4, :4] = 7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160
C[5, :3] = 8.083246795921522, -7.981132988064893, -31.52159432874371
C[5, 3:] = 16.31930543123136, -6.058818238834054
DENSE = np.array(
    [
        [10.12623508344586, -7.487995877610167, -34.80091861555747, -7.992771707568823],
        [-0.6762803392801253, 6.087714651680015, 16.43084320892478, 24.76722511418386],
    ]
)
DENSE = np.c_[DENSE, [1.025137723295662, -6.594389125716872], [0, 0]]
NEGLIGIBLE_STATE = 1e-30  # so that the far tail of a pulse is not integrated to full precision
STAGE_TIMES = np.array([0, 0.386, 0.21, 0.63, 1, 1])  # as fractions of the step
RADAU = np.array([[5 / 12, -1 / 12], [3 / 4, 1 / 4]])  # its nodes are THIRD and END


@inner
def interpolate_state(vectors: np.ndarray, fraction: float, state: np.ndarray) -> None:
    """Fill `state` with the dense output at `fraction` of the step."""
    for i in range(vectors.shape[1]):
        state[i] = vectors[STATE, i]
    for stage in range(6):
        weight = A[6, stage] + (1 - fraction) * (DENSE[0, stage] + fraction * DENSE[1, stage])
        for i in range(vectors.shape[1]):
            state[i] += fraction * weight * vectors[stage, i]


@inner
def _evaluate_directly(
    workspace: SolverWorkspace, rate_row: int, margin_row: int, taped: bool
) -> bool:
    """The fast path of `evaluate_rates`, into a row of `vectors` and of `switch_status`.

    Returns False if it does not apply: with unknowns, while sliding, or for an undefined rate.
    """
    registers, results, status = (
        workspace.machine.registers,
        workspace.rates.results,
        workspace.switch_status,
    )
    if len(workspace.rates.unknowns) or workspace.scalars[SURFACE_COUNT]:
        return False
    switches, total = workspace.switches, 0.0
    for k in range(len(switches)):
        registers[switches[k, MODE_REGISTER]] = status[MODE, k]
    execute_code(workspace.rates.code, workspace.machine, taped)
    for k in range(len(switches)):
        status[margin_row, k] = (2 * status[MODE, k] - 1) * registers[switches[k, FUNCTION]]
    for i in range(len(results)):
        workspace.vectors[rate_row, i] = registers[results[i]]
        total += registers[results[i]]
    return math.isfinite(total)


@inner
def linearize_rates(workspace: SolverWorkspace, jacobian: np.ndarray) -> None:
    """Compute the rates and their `jacobian` at the states in the registers."""
    if not _evaluate_directly(workspace, np.int64(RATE), np.int64(MARGIN), TRUE):
        evaluate_rates(workspace, workspace.vectors[RATE], jacobian)
        return
    for i in range(len(workspace.rates.results)):
        fill_vector(jacobian[i], 0.0)
        workspace.vectors[RATE_MAGNITUDE, i] = backpropagate(
            workspace.rates.code, workspace.machine, workspace.rates.results[i], 1.0, jacobian[i]
        )


@inner
def attempt_step(workspace: SolverWorkspace, h: float, span: float) -> tuple[float, int]:
    """Compute the stages of a step `h` between two rows that are `span` apart.

    Returns the largest relative error, and the index of the state that has it.
    """
    registers, vectors, matrix = workspace.machine.registers, workspace.vectors, workspace.matrix
    jacobian, n = workspace.jacobians[END], len(workspace.rates.results)
    for i in range(n):
        if not math.isfinite(vectors[RATE, i]):
            return math.inf, i
        for j in range(n):
            matrix[i, j], matrix[i, n + j] = -jacobian[i, j], 0.0
        matrix[i, i] += 1 / (GAMMA * h)
        matrix[i, n + i] = 1.0
    solve_in_place(matrix, n, 2 * n)
    for stage in range(6):
        for i in range(n):
            registers[i] = vectors[STATE, i]
            for earlier in range(stage):
                registers[i] += A[stage, earlier] * vectors[earlier, i]
        if stage and not _evaluate_directly(workspace, np.int64(TRIAL_RATE), stage, FALSE):
            evaluate_rates(workspace, vectors[TRIAL_RATE], jacobian[:0])
            for k in range(len(workspace.switches)):
                workspace.switch_status[stage, k] = workspace.switch_status[MARGIN, k]
        for i in range(n):
            right_side = vectors[TRIAL_RATE if stage else RATE, i]
            if not math.isfinite(right_side):
                return math.inf, i
            for earlier in range(stage):
                right_side += C[stage, earlier] / h * vectors[earlier, i]
            vectors[SCRATCH, i] = right_side
        for i in range(n):
            total = 0.0
            for j in range(n):
                total += matrix[i, n + j] * vectors[SCRATCH, j]
            vectors[stage, i] = total
    worst_error, worst_state = 1e-300, 0
    for i in range(n):
        old, new = abs(vectors[STATE, i]), abs(registers[i] + vectors[5, i])
        vectors[PEAK, i] = max(vectors[PEAK, i], old)
        # The error scale of a state near zero is its peak, or else its extrapolated value,
        # plus the change that the other states can cause before the next row.
        floor = vectors[PEAK, i] if vectors[PEAK, i] > 0 else new * span / h
        for j in range(n):
            coupling = abs(jacobian[i, j] * vectors[STATE, j])
            floor += 1e-3 * coupling / (1 / span + abs(jacobian[i, i]))
        # No step size resolves the rounding error of a rate, as in the tail of tanh(a) − tanh(b).
        rounding = 1e-15 * vectors[RATE_MAGNITUDE, i] / (1 / h + abs(jacobian[i, i]))
        error = (abs(vectors[5, i]) - rounding) / (max(old, new) + 0.01 * floor + NEGLIGIBLE_STATE)
        if not math.isfinite(error):
            return math.inf, i
        if error > worst_error:
            worst_error, worst_state = error, i
    return worst_error, worst_state


@inner
def accept_step(workspace: SolverWorkspace, h: float, with_sensitivity: bool) -> None:
    """Move the states to the end of the step. `with_sensitivity` also linearizes them there."""
    registers, vectors = workspace.machine.registers, workspace.vectors
    for node in range(THIRD if with_sensitivity else END, END + 1):
        interpolate_state(vectors, 1 / 3 if node == THIRD else 1.0, registers)
        if with_sensitivity:
            linearize_rates(workspace, workspace.jacobians[node])
    for i in range(vectors.shape[1]):
        vectors[STATE, i] = registers[i]
    if with_sensitivity:
        _advance_sensitivity(workspace.jacobians, workspace.sensitivity, workspace.matrix, h)


@inner
def _advance_sensitivity(
    jacobians: np.ndarray, sensitivity: np.ndarray, matrix: np.ndarray, h: float
) -> None:
    n, width = sensitivity.shape
    for node in range(2):
        third, end = h * RADAU[node, THIRD], h * RADAU[node, END]
        for i in range(n):
            row, old = matrix[node * n + i], sensitivity[i]
            at_third, at_end = jacobians[THIRD, i], jacobians[END, i]
            for j in range(n):
                row[j], row[n + j] = -third * at_third[j], -end * at_end[j]
            row[node * n + i] += 1
            for k in range(np.uint64(n), np.uint64(width)):
                row[np.uint64(n) + k] = old[k] + third * at_third[k] + end * at_end[k]
    solve_in_place(matrix, 2 * n, n + width)
    for i in range(n):
        for k in range(np.uint64(n), np.uint64(width)):
            sensitivity[i, k] = matrix[n + i, np.uint64(n) + k]
