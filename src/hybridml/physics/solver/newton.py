"""Evaluates a section with its implicit equations: damped Newton, implicit function theorem."""

import math

import numpy as np

from hybridml.physics.expressions.newton_settings import (
    BACKTRACK_FACTOR,
    CROSSING_RATIO,
    RESIDUAL_TOLERANCE,
    SHRINK_LIMITS,
)
from hybridml.physics.solver.interpreter import ADJOINT, TRUE, backpropagate, execute_code
from hybridml.physics.solver.jit import inner
from hybridml.physics.solver.layout import (
    FAILED_EQUATION,
    CodeSection,
    SolverWorkspace,
)
from hybridml.physics.solver.linear import fill_vector, solve_in_place

MAX_ITERATIONS = 120
ITERATE, VALUE, RESIDUAL = range(3)  # columns of `CodeSection.unknowns`
INITIAL, LAST_SOLUTION = 1, 2  # offsets from the iterate's register
POINT, STEP, GUESS, SCALE = range(4)  # rows of `SolverWorkspace.newton_vectors`


@inner
def evaluate_section(section: CodeSection, workspace: SolverWorkspace, taped: bool) -> None:
    """Solve for the unknowns, which are NaN on failure, and compute all results."""
    code, unknowns = section.code, section.unknowns
    registers, matrix, count = workspace.machine.registers, workspace.newton_matrix, len(unknowns)
    failed_equation = -1
    for source in range(INITIAL, LAST_SOLUTION + 1 if count else 0):
        if source == LAST_SOLUTION and registers[unknowns[0, ITERATE] + source] == math.inf:
            break
        for j in range(count):
            registers[unknowns[j, ITERATE]] = registers[unknowns[j, ITERATE] + source]
        failed_equation = _iterate_newton(section, workspace)
        if failed_equation < 0:
            break
    for j in range(count):
        if failed_equation < 0:
            registers[unknowns[j, ITERATE] + LAST_SOLUTION] = registers[unknowns[j, ITERATE]]
        else:
            registers[unknowns[j, ITERATE]] = math.nan
            workspace.scalars[FAILED_EQUATION] = failed_equation
    execute_code(code, workspace.machine, taped)
    if taped and count:  # the unknowns' gradients: −(∂F/∂z)⁻¹ ∂F/∂(states, parameters)
        offset = len(matrix)
        for i in range(count):
            fill_vector(matrix[i], 0.0)
            backpropagate(code, workspace.machine, unknowns[i, RESIDUAL], -1.0, matrix[i][offset:])
            for j in range(count):
                matrix[i, j] = -workspace.machine.tape[unknowns[j, VALUE], ADJOINT]
        solve_in_place(matrix, count, matrix.shape[1])


@inner
def add_gradient(
    section: CodeSection,
    workspace: SolverWorkspace,
    register: int,
    seed: float,
    gradient: np.ndarray,
) -> float:
    """Like `backpropagate`, including the dependence through the unknowns."""
    matrix = workspace.newton_matrix
    magnitude = backpropagate(section.code, workspace.machine, register, seed, gradient)
    for j in range(len(section.unknowns)):
        adjoint = workspace.machine.tape[section.unknowns[j, VALUE], ADJOINT]
        for k in range(len(gradient) if adjoint != 0 else 0):
            contribution = adjoint * matrix[j, len(matrix) + k]
            gradient[k] += contribution if math.isfinite(contribution) else 0.0
    return magnitude


@inner
def _iterate_newton(section: CodeSection, workspace: SolverWorkspace) -> int:
    """Returns −1 on convergence, or else the index of the equation with the largest residual."""
    code, unknowns = section.code, section.unknowns
    machine, matrix, vectors = workspace.machine, workspace.newton_matrix, workspace.newton_vectors
    registers, tape, count = machine.registers, machine.tape, len(unknowns)
    merit, damping, is_forced, worst_equation = math.inf, 1.0, True, 0
    for iteration in range(MAX_ITERATIONS):
        execute_code(code, machine, TRUE)
        trial_merit, is_finite = 0.0, True
        for i in range(count):
            residual = registers[unknowns[i, RESIDUAL]]
            if iteration == 0 and not math.isfinite(residual):
                return i
            is_finite = is_finite and math.isfinite(residual)
            trial_merit += (residual / vectors[SCALE, i]) ** 2
        if is_finite and (is_forced or trial_merit < merit):
            for j in range(count):
                vectors[POINT, j] = registers[unknowns[j, VALUE]]
                vectors[GUESS, j] = vectors[GUESS if iteration else POINT, j]
            worst_error = 0.0
            for i in range(count):
                residual = registers[unknowns[i, RESIDUAL]]
                no_gradient, vectors[SCALE, i] = matrix[i][:0], abs(residual) + 1e-300
                magnitude = backpropagate(code, machine, unknowns[i, RESIDUAL], 1.0, no_gradient)
                magnitude += 1e-300
                for j in range(count):
                    matrix[i, j] = tape[unknowns[j, VALUE], ADJOINT]
                    magnitude += 1e-6 * abs(matrix[i, j] * vectors[GUESS, j])  # for a root at 0
                    vectors[SCALE, i] += abs(matrix[i, j] * vectors[POINT, j])
                matrix[i, count] = -residual
                if abs(residual) / magnitude > worst_error:
                    worst_error, worst_equation = abs(residual) / magnitude, i
            solve_in_place(matrix, count, count + 1)
            merit, damping, is_forced = 0.0, 1.0, False
            for j in range(count):
                point, step, guess = vectors[POINT, j], matrix[j, count], vectors[GUESS, j]
                if worst_error <= RESIDUAL_TOLERANCE:
                    refined = point + step if math.isfinite(step) else point
                    registers[unknowns[j, ITERATE]] = 0.0 if refined * point < 0 else refined
                elif not math.isfinite(step):  # a singular Jacobian: perturb the point
                    step, is_forced = 0.01 * point if point != 0 else 1.0, True
                elif point * guess > 0 and point * (point + step) <= 0:
                    if point / guess > CROSSING_RATIO:
                        factor = min(max(point / guess, SHRINK_LIMITS[0]), SHRINK_LIMITS[1])
                        step, is_forced = point * (factor - 1), True
                    elif abs(step) > abs(guess):
                        step = -guess
                vectors[STEP, j] = step
                merit += (registers[unknowns[j, RESIDUAL]] / vectors[SCALE, j]) ** 2
            if worst_error <= RESIDUAL_TOLERANCE:
                return -1
        else:
            damping *= BACKTRACK_FACTOR
        for j in range(count):
            registers[unknowns[j, ITERATE]] = vectors[POINT, j] + damping * vectors[STEP, j]
    return worst_equation
