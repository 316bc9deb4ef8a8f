"""Changes the modes of switches, and applies the resulting jump to the sensitivities."""

import math

import numpy as np

from hybridml.physics.solver.interpreter import FALSE, TRUE
from hybridml.physics.solver.jit import inner
from hybridml.physics.solver.layout import (
    END,
    OLD_RATE,
    RATE,
    STATE,
    SURFACE_COUNT,
    TOLERANCE,
    SolverWorkspace,
    SwitchKind,
)
from hybridml.physics.solver.linear import apply_chain_rule, compute_dot
from hybridml.physics.solver.sliding import (
    DEPENDENT,
    DIRECTION,
    FRACTION,
    FUNCTION,
    KIND,
    MAGNITUDE,
    MARGIN,
    MODE,
    MODE_REGISTER,
    NORMAL,
    NOT_SLIDING,
    OFFSET,
    PREVIOUS,
    SMALLEST,
    SPEED_0,
    SPEED_1,
    SURFACE,
    SWITCH,
    compute_normal,
    evaluate_corner,
    evaluate_rates,
    project_onto_surfaces,
)

JUMP, ROOT, KINK, PEAK, PHASE, POLE = (kind.value for kind in SwitchKind)
NEGLIGIBLE = 1e-14  # a g below this fraction of its largest magnitude counts as zero
ROOT_OVERSHOOT = 10.0  # tolerances by which a base may be negative before its root is undefined


@inner
def reset_switches(workspace: SolverWorkspace) -> None:
    status = workspace.switch_status
    workspace.scalars[SURFACE_COUNT] = 0
    for k in range(len(workspace.switches)):
        status[MODE, k], status[SURFACE, k], status[PREVIOUS, k] = math.nan, NOT_SLIDING, math.nan
        status[MAGNITUDE, k], status[SMALLEST, k] = 0.0, math.inf
        _scale_root(workspace, k, 0.0)


@inner
def record_switches(workspace: SolverWorkspace, releases_changed: bool) -> None:
    """Record each g. Call it before and after the states or inputs change discontinuously.

    The second call sets `releases_changed`, which releases each mode whose g has changed.
    """
    status, registers = workspace.switch_status, workspace.machine.registers
    has_jumps = workspace.surfaces.shape[1] > 0
    for i in range(workspace.vectors.shape[1]):
        registers[i] = workspace.vectors[STATE, i]
    if has_jumps:
        evaluate_corner(workspace.rates, workspace, np.int64(0), FALSE, TRUE)
    for k in range(len(workspace.switches)):
        kind, value = workspace.switches[k, KIND], registers[workspace.switches[k, FUNCTION]]
        if releases_changed and (kind > ROOT or value != status[PREVIOUS, k]):
            if status[SURFACE, k] >= 0:
                _remove_surface(workspace, int(status[SURFACE, k]), math.nan)
            status[MODE, k] = math.nan
            if kind == ROOT:  # a difference h1 − h2 has the rounding error of its operands
                normal = workspace.surface_gradients[NORMAL, -1]
                compute_normal(workspace, k, normal)
                for i in range(workspace.vectors.shape[1]):
                    _scale_root(workspace, k, abs(normal[i] * registers[i]))
        status[PREVIOUS, k] = value
    if releases_changed and has_jumps:
        _update_surfaces(workspace)


@inner
def hold_modes(workspace: SolverWorkspace) -> None:
    """After an evaluation of the rates, hold each released mode, and store the initial margins."""
    status, registers = workspace.switch_status, workspace.machine.registers
    for k in range(len(workspace.switches)):
        kind, value = workspace.switches[k, KIND], registers[workspace.switches[k, FUNCTION]]
        if status[SURFACE, k] == NOT_SLIDING:
            # A base can jump to zero without a crossing, where it is the result of a branch.
            threshold = NEGLIGIBLE * status[MAGNITUDE, k]
            is_empty = kind == ROOT and value <= -threshold < 0
            is_modeless = kind == POLE or (kind == PEAK and abs(value) < threshold)
            is_released = is_empty or is_modeless or math.isnan(status[MODE, k])
            if is_released and not math.isnan(value):
                is_positive = value > 0 or (value == 0 and kind == KINK) or kind == PHASE
                status[MODE, k] = 1.0 if is_positive else 0.0
                status[MARGIN, k] = value if is_positive else -value
            if kind == ROOT and value > status[MAGNITUDE, k]:
                _scale_root(workspace, k, value)
            elif kind >= PEAK and math.isfinite(value):
                status[MAGNITUDE, k] = max(status[MAGNITUDE, k], abs(value))
                status[SMALLEST, k] = min(status[SMALLEST, k], abs(value))
        status[0, k] = status[MARGIN, k]


@inner
def cross_switch(workspace: SolverWorkspace, switch: int) -> None:
    """The state has reached the end of the switch's mode: change the mode, or start sliding."""
    status, surfaces, gradients = (
        workspace.switch_status,
        workspace.surfaces,
        workspace.surface_gradients,
    )
    vectors, registers, sensitivity = (
        workspace.vectors,
        workspace.machine.registers,
        workspace.sensitivity,
    )
    kind, surface = workspace.switches[switch, KIND], int(workspace.scalars[SURFACE_COUNT])
    state_count, new_mode = vectors.shape[1], 1 - status[MODE, switch]
    if status[SURFACE, switch] < 0 and (kind > ROOT or surface == surfaces.shape[1]):
        status[MODE, switch] = new_mode
        return
    for i in range(state_count):
        registers[i] = vectors[STATE, i]
    no_jacobian = workspace.jacobians[END, :0]
    evaluate_rates(workspace, vectors[OLD_RATE], no_jacobian)
    if status[SURFACE, switch] >= 0:  # the rates are continuous where sliding ends
        surface = int(status[SURFACE, switch])
        is_rising = surfaces[SPEED_0, surface] + surfaces[SPEED_1, surface] > 0
        _remove_surface(workspace, surface, 1.0 if is_rising else 0.0)
        _update_surfaces(workspace)
        return

    evaluate_corner(workspace.rates, workspace, (1 << surface) - 1, TRUE, TRUE)
    value, normal = registers[workspace.switches[switch, FUNCTION]], gradients[NORMAL, -1]
    _add_surface(workspace, switch)
    surface = int(status[SURFACE, switch])
    evaluate_rates(workspace, vectors[RATE], no_jacobian)
    gain = surfaces[SPEED_0, surface] - surfaces[SPEED_1, surface]
    if gain > 0 and (status[MARGIN, switch] >= 0 or (kind == ROOT and new_mode == 0)):
        value += registers[workspace.switches[switch, MODE_REGISTER] + 1] if kind == ROOT else 0.0
        for i in range(state_count):  # remove the location error, so that a state is exactly 0
            vectors[STATE, i] += gradients[DIRECTION, surface, i] / gain * value
            registers[i] = vectors[STATE, i]
        evaluate_rates(workspace, vectors[RATE], no_jacobian)
    is_sliding = gain > 0 and status[MARGIN, switch] >= 0
    if is_sliding:
        for j in range(int(workspace.scalars[SURFACE_COUNT])):
            for k in range(len(normal)):
                gradients[OFFSET, j, k] = gradients[NORMAL, j, k] if k >= state_count else 0.0
        for i in range(state_count):
            for k in range(state_count):
                sensitivity[i, k] = 0.0
        project_onto_surfaces(workspace, sensitivity)
    if not is_sliding or (kind == ROOT and surfaces[SPEED_0, surface] <= 0):
        _remove_surface(workspace, surface, 0.0 if is_sliding else new_mode)
    _update_surfaces(workspace)
    speed = compute_dot(normal, vectors[OLD_RATE])
    if not is_sliding and kind == JUMP and abs(speed) > 0:
        # The crossing time τ has dτ/dθ = −(dg/dθ) / (dg/dt), and S jumps by (f⁻ − f⁺) dτ/dθ.
        evaluate_rates(workspace, vectors[RATE], no_jacobian)
        apply_chain_rule(normal, sensitivity)
        for i in range(state_count):
            factor = (vectors[RATE, i] - vectors[OLD_RATE, i]) / speed
            for k in range(state_count, len(normal)):
                sensitivity[i, k] += factor * normal[k]


@inner
def _scale_root(workspace: SolverWorkspace, switch: int, magnitude: float) -> None:
    status, register = workspace.switch_status, workspace.switches[switch, MODE_REGISTER]
    if (
        workspace.switches[switch, KIND] == ROOT
        and status[MAGNITUDE, switch] <= magnitude < math.inf
    ):
        status[MAGNITUDE, switch] = magnitude
        overshoot = ROOT_OVERSHOOT * workspace.scalars[TOLERANCE]
        workspace.machine.registers[register + 1] = NEGLIGIBLE * magnitude
        workspace.machine.registers[register + 2] = -overshoot * magnitude


@inner
def _add_surface(workspace: SolverWorkspace, switch: int) -> None:
    """Start sliding on the switch, and on each comparison whose g is a multiple of its g."""
    status, registers = workspace.switch_status, workspace.machine.registers
    surface, state_count = int(workspace.scalars[SURFACE_COUNT]), workspace.vectors.shape[1]
    normal, other_normal = (
        workspace.surface_gradients[NORMAL, -1],
        workspace.surface_gradients[OFFSET, -1],
    )
    compute_normal(workspace, switch, normal)
    rounding = 0.0
    for i in range(state_count):
        rounding += 1e-13 * abs(normal[i] * registers[i])
    for k in range(len(workspace.switches) if workspace.switches[switch, KIND] == JUMP else 0):
        if k == switch or workspace.switches[k, KIND] != JUMP or status[SURFACE, k] != NOT_SLIDING:
            continue
        compute_normal(workspace, k, other_normal)
        ratio = compute_dot(other_normal, normal) / compute_dot(normal, normal)
        distance = registers[workspace.switches[k, FUNCTION]] / ratio
        is_same = abs(distance - registers[workspace.switches[switch, FUNCTION]]) <= rounding
        for i in range(len(normal)):
            is_same = is_same and abs(other_normal[i] / ratio - normal[i]) <= 1e-9 * abs(normal[i])
        if is_same:
            status[SURFACE, k], status[MODE, k] = surface, 0.0 if ratio > 0 else 1.0
    workspace.surfaces[SWITCH, surface] = switch
    workspace.surfaces[FRACTION, surface] = 1 - status[MODE, switch]
    status[SURFACE, switch], status[MODE, switch] = surface, 0.0
    workspace.scalars[SURFACE_COUNT] += 1
    # Sliding ends on a surface that this switch moves, such as a setpoint that steps.
    for mode in range(2 if surface else 0):
        evaluate_corner(workspace.rates, workspace, mode << surface, FALSE, FALSE)
        for j in range(surface - 1, -1, -1):
            k = int(workspace.surfaces[SWITCH, j])
            value = registers[workspace.switches[k, FUNCTION]]
            if mode and value != status[PREVIOUS, k]:
                _remove_surface(workspace, j, math.nan)
            status[PREVIOUS, k] = value
    _mark_dependent_switches(workspace)


@inner
def _remove_surface(workspace: SolverWorkspace, surface: int, mode: float) -> None:
    """Stop sliding on `surface`, in `mode`. The last surface takes its index."""
    status, last = workspace.switch_status, int(workspace.scalars[SURFACE_COUNT]) - 1
    for k in range(len(workspace.switches)):
        if status[SURFACE, k] == surface:
            status[SURFACE, k], status[MODE, k] = NOT_SLIDING, abs(status[MODE, k] - mode)
        elif status[SURFACE, k] == last:
            status[SURFACE, k] = surface
    for row in range(len(workspace.surfaces)):
        workspace.surfaces[row, surface] = workspace.surfaces[row, last]
    workspace.scalars[SURFACE_COUNT] = last


@inner
def _update_surfaces(workspace: SolverWorkspace) -> None:
    """Remove each sliding surface that no longer attracts the solution."""
    surfaces = workspace.surfaces
    while True:
        _mark_dependent_switches(workspace)
        if workspace.scalars[SURFACE_COUNT] == 0:
            return
        evaluate_rates(workspace, workspace.vectors[RATE], workspace.jacobians[END, :0])
        for j in range(int(workspace.scalars[SURFACE_COUNT])):
            if workspace.switch_status[MARGIN, int(surfaces[SWITCH, j])] < 0:
                is_rising = surfaces[SPEED_0, j] + surfaces[SPEED_1, j] > 0
                _remove_surface(workspace, j, 1.0 if is_rising else 0.0)
                break
        else:
            return


@inner
def _mark_dependent_switches(workspace: SolverWorkspace) -> None:
    """Release the switches whose g depends on a sliding mode: no one mode fits all corners."""
    status, surface_count = workspace.switch_status, int(workspace.scalars[SURFACE_COUNT])
    for k in range(len(workspace.switches)):
        if status[SURFACE, k] == DEPENDENT:
            status[SURFACE, k] = NOT_SLIDING
    for corner in range(1 << surface_count if surface_count else 0):
        evaluate_corner(workspace.rates, workspace, corner, FALSE, FALSE)
        for k in range(len(workspace.switches)):
            value = workspace.machine.registers[workspace.switches[k, FUNCTION]]
            if corner == 0:
                status[PREVIOUS, k] = value
            elif status[SURFACE, k] == NOT_SLIDING and value != status[PREVIOUS, k]:
                status[SURFACE, k], status[MODE, k] = DEPENDENT, math.nan
