"""Evaluates the rates with each switch held in its mode, or sliding on its surface g = 0.

Where the rates on both sides point at a surface, the solution is Filippov's: the convex
combination of both sides that keeps g constant. With several such surfaces the combination is
multilinear over the corners, which are the combinations of their modes.
"""

import math

import numpy as np

from hybridml.physics.solver.interpreter import TRUE
from hybridml.physics.solver.jit import inner
from hybridml.physics.solver.layout import (
    RATE_MAGNITUDE,
    SURFACE_COUNT,
    TIME_SCALE,
    CodeSection,
    SolverWorkspace,
)
from hybridml.physics.solver.linear import compute_dot, fill_vector
from hybridml.physics.solver.newton import add_gradient, evaluate_section

KIND, FUNCTION, MODE_REGISTER = range(3)  # columns of `SolverWorkspace.switches`
# Rows of `switch_status`, after the margin at each of the six stages. The mode is 1 for
# g > 0, 0 for g < 0 and NaN if not held. The margin is negative once the mode is invalid.
MODE, SURFACE, MARGIN, PREVIOUS, MAGNITUDE, SMALLEST = range(6, 12)
NOT_SLIDING, DEPENDENT = -1, -2  # values of SURFACE; a DEPENDENT g differs between the corners
# Rows of `SolverWorkspace.surfaces`: the switch, the weight of mode 1, and dg/dt in modes 0 and 1.
SWITCH, FRACTION, SPEED_0, SPEED_1 = range(4)
# Planes of `SolverWorkspace.surface_gradients`: ∇g, d(∇g)/dt, ∇FRACTION and ∂rates/∂FRACTION.
NORMAL, OFFSET, FRACTION_GRADIENT, DIRECTION = range(4)
MAX_SWEEPS = 60


@inner
def evaluate_corner(
    section: CodeSection, workspace: SolverWorkspace, corner: int, holds_modes: bool, taped: bool
) -> None:
    """Bit j of `corner` is the mode of surface j. The other modes apply only if `holds_modes`."""
    status, registers = workspace.switch_status, workspace.machine.registers
    while True:
        for k in range(len(workspace.switches)):
            mode = status[MODE, k] if holds_modes else math.nan
            if status[SURFACE, k] >= 0:
                mode = abs(status[MODE, k] - ((corner >> int(status[SURFACE, k])) & 1))
            registers[workspace.switches[k, MODE_REGISTER]] = mode
        evaluate_section(section, workspace, taped)
        total = 0.0
        for register in section.results:
            total += registers[register]
        if math.isfinite(total) or not holds_modes:
            return
        holds_modes = False  # a held branch may be undefined past its switch, as log(x) at x < 0


@inner
def evaluate_rates(workspace: SolverWorkspace, rate: np.ndarray, jacobian: np.ndarray) -> None:
    """At the states in the registers, fill `rate`, the margins, and `jacobian` unless empty."""
    rates, status, registers = workspace.rates, workspace.switch_status, workspace.machine.registers
    surfaces, gradients = workspace.surfaces, workspace.surface_gradients
    surface_count, state_count = int(workspace.scalars[SURFACE_COUNT]), len(rate)
    taped = len(jacobian) > 0
    for corner in range(1 << surface_count):
        evaluate_corner(rates, workspace, corner, TRUE, taped or surface_count > 0)
        for i in range(state_count):
            rate[i] = workspace.corner_rates[corner, i] = registers[rates.results[i]]
    for k in range(len(workspace.switches)):
        margin = (2 * status[MODE, k] - 1) * registers[workspace.switches[k, FUNCTION]]
        status[MARGIN, k] = margin if status[SURFACE, k] == NOT_SLIDING else math.nan
    for j in range(surface_count):
        compute_normal(workspace, int(surfaces[SWITCH, j]), gradients[NORMAL, j])
    if surface_count:
        _solve_fractions(workspace, rate)
    if not taped:
        return
    if surface_count:  # the curvature of each surface, by a difference along the solution
        time_step, state = 1e-5 * workspace.scalars[TIME_SCALE], gradients[DIRECTION, -1]
        for i in range(state_count):
            state[i] = registers[i]
            registers[i] += time_step * rate[i]
        evaluate_corner(rates, workspace, (1 << surface_count) - 1, TRUE, TRUE)
        for j in range(surface_count):
            compute_normal(workspace, int(surfaces[SWITCH, j]), gradients[OFFSET, j])
            for k in range(jacobian.shape[1]):
                gradients[OFFSET, j, k] -= gradients[NORMAL, j, k]
                gradients[OFFSET, j, k] /= time_step
        for i in range(state_count):
            registers[i] = state[i]
    for corner in range(1 << surface_count):
        if surface_count:
            evaluate_corner(rates, workspace, corner, TRUE, TRUE)
        weight = compute_corner_weight(workspace, corner, surface_count)
        for i in range(state_count):
            if corner == 0:
                fill_vector(jacobian[i], 0.0)
            magnitude = add_gradient(rates, workspace, rates.results[i], weight, jacobian[i])
            workspace.vectors[RATE_MAGNITUDE, i] = magnitude
    if surface_count:
        project_onto_surfaces(workspace, jacobian)


@inner
def compute_normal(workspace: SolverWorkspace, switch: int, gradient: np.ndarray) -> None:
    """After a taped evaluation of the rates, fill `gradient` with that of the switch's g."""
    fill_vector(gradient, 0.0)
    add_gradient(workspace.rates, workspace, workspace.switches[switch, FUNCTION], 1.0, gradient)


@inner
def compute_corner_weight(workspace: SolverWorkspace, corner: int, surface: int) -> float:
    """The corner's weight, differentiated in the fraction of `surface` if that is sliding."""
    weight = 1.0
    for j in range(int(workspace.scalars[SURFACE_COUNT])):
        fraction, is_set = workspace.surfaces[FRACTION, j], (corner >> j) & 1
        if j == surface:
            weight *= 1.0 if is_set else -1.0
        else:
            weight *= fraction if is_set else 1 - fraction
    return weight


@inner
def project_onto_surfaces(workspace: SolverWorkspace, matrix: np.ndarray) -> None:
    """Add DIRECTION times FRACTION_GRADIENT to `matrix`, so that NORMAL · matrix + OFFSET = 0."""
    gradients, state_count = workspace.surface_gradients, workspace.vectors.shape[1]
    surface_count = int(workspace.scalars[SURFACE_COUNT])
    for sweep in range(MAX_SWEEPS if surface_count > 1 else 1):
        for j in range(surface_count):
            gain = workspace.surfaces[SPEED_0, j] - workspace.surfaces[SPEED_1, j]
            if sweep == 0:
                fill_vector(gradients[FRACTION_GRADIENT, j], 0.0)
            for k in range(matrix.shape[1] if gain > 0 else 0):
                defect = gradients[OFFSET, j, k]
                for i in range(state_count):
                    defect += gradients[NORMAL, j, i] * matrix[i, k]
                gradients[FRACTION_GRADIENT, j, k] += defect / gain
                for i in range(state_count):
                    matrix[i, k] += gradients[DIRECTION, j, i] / gain * defect


@inner
def _solve_fractions(workspace: SolverWorkspace, rate: np.ndarray) -> None:
    """Projected Gauss-Seidel for the fractions in [0, 1] at which each dg/dt is zero."""
    surfaces, gradients = workspace.surfaces, workspace.surface_gradients
    surface_count = int(workspace.scalars[SURFACE_COUNT])
    for _ in range(MAX_SWEEPS):
        change = 0.0
        for j in range(surface_count):
            normal, direction = gradients[NORMAL, j], gradients[DIRECTION, j]
            old_fraction, surfaces[FRACTION, j] = surfaces[FRACTION, j], 0.0
            fill_vector(rate, 0.0)
            fill_vector(direction, 0.0)
            for corner in range(1 << surface_count):
                weight = compute_corner_weight(workspace, corner, surface_count)
                derivative = compute_corner_weight(workspace, corner, j)
                for i in range(len(rate)):
                    rate[i] += weight * workspace.corner_rates[corner, i]
                    direction[i] += derivative * workspace.corner_rates[corner, i]
            speed, gain = compute_dot(normal, rate), -compute_dot(normal, direction)
            fraction = min(max(speed / gain, 0.0), 1.0) if gain > 0 else old_fraction
            surfaces[FRACTION, j], change = fraction, change + abs(fraction - old_fraction)
            surfaces[SPEED_0, j], surfaces[SPEED_1, j] = speed, speed - gain
            margin = min(speed, gain - speed) + 1e-12 * abs(gain)  # allows for rounding
            workspace.switch_status[MARGIN, int(surfaces[SWITCH, j])] = margin
            for i in range(len(rate)):
                rate[i] += fraction * direction[i]
        if surface_count == 1 or change < 1e-14:
            return
