"""Locates the first switch inside a step, on the step's dense output."""

import math

import numpy as np

from hybridml.physics.solver.jit import inner
from hybridml.physics.solver.layout import END, TRIAL_RATE, SolverWorkspace
from hybridml.physics.solver.rodas import STAGE_TIMES, interpolate_state
from hybridml.physics.solver.sliding import KIND, MAGNITUDE, MARGIN, SMALLEST, evaluate_rates
from hybridml.physics.solver.switching import KINK, NEGLIGIBLE, PEAK, PHASE, POLE, ROOT

MAX_PHASE_CHANGE = 1.5  # radians per step; less than the distance from a zero to an extremum
MAX_POLE_APPROACH = 0.9  # the share of a denominator that it may lose in one step
MAX_POLE_RANGE = 1e10  # a denominator that varies by a larger factor has a removable zero
# As fractions of the step:
RESOLUTION = 1e-12
PEAK_OVERSHOOT = 1e-7  # so that no step ends on a 0/0, as in x / (1 − exp(−x))


@inner
def locate_switch(workspace: SolverWorkspace, ignored_switch: int) -> tuple[float, int]:
    """The fraction of the step at which it must end, and the switch there or −1."""
    status, end, first_switch = workspace.switch_status, 1.0, -1
    for k in range(len(workspace.switches)):
        initial, change = status[0, k], status[5, k] - status[0, k]
        if workspace.switches[k, KIND] == PHASE:
            if abs(change) * end > MAX_PHASE_CHANGE:
                end, first_switch = 0.9 * MAX_PHASE_CHANGE / abs(change), -1
            continue
        if workspace.switches[k, KIND] == POLE:
            # S / (K + S) with a small K is almost 1 on both sides, so a long step shows no error.
            is_resolved = status[MAGNITUDE, k] < MAX_POLE_RANGE * status[SMALLEST, k]
            for stage in range(1, 6):
                fraction = MAX_POLE_APPROACH * initial / (initial - status[stage, k])
                if is_resolved and ignored_switch < 0 and 0 < fraction < end:
                    end, first_switch = 0.9 * fraction, -1
            continue
        pending = first_switch if first_switch >= 0 else ignored_switch
        if pending >= 0 and workspace.switches[pending, KIND] == ROOT and status[0, pending] > 0:
            is_same_kink = workspace.switches[k, KIND] == KINK and _is_proportional(
                status, k, pending
            )
            if is_same_kink:  # in sqrt(max(h, 0)), the root comes first and sets h to zero
                continue
        # The stages give the margin at no cost, so most switches need no further evaluation.
        lowest, nonlinearity = initial if initial > 0 else math.inf, 0.0
        for stage in range(1, 6):
            lowest = min(lowest, status[stage, k] - min(initial, 0.0))
            chord = initial + STAGE_TIMES[stage] * change
            nonlinearity = max(nonlinearity, abs(status[stage, k] - chord))
        # A depleted state oscillates about zero with a negligible amplitude.
        amplitude = abs(initial) + abs(change) + nonlinearity
        if workspace.switches[k, KIND] == PEAK and amplitude < NEGLIGIBLE * status[MAGNITUDE, k]:
            continue
        if k != ignored_switch and not math.isnan(initial) and lowest < nonlinearity:
            fraction, crosses = _search_margin(workspace, k, end)
            if crosses and workspace.switches[k, KIND] == PEAK:
                fraction = min(fraction + PEAK_OVERSHOOT, end)
            if fraction < end * (1 - RESOLUTION) or (crosses and ignored_switch < 0 and end == 1):
                end, first_switch = fraction, k if crosses else -1
    return end, first_switch


@inner
def _is_proportional(status: np.ndarray, a: int, b: int) -> bool:
    """Whether two margins fall by the same factor over the step."""
    return abs(status[5, a] / status[0, a] - status[5, b] / status[0, b]) < 1e-3


@inner
def _evaluate_margin(workspace: SolverWorkspace, switch: int, fraction: float) -> float:
    """A margin that starts negative, by the location error of its last switch, is shifted to 0."""
    margin = workspace.switch_status[0, switch]
    if fraction > 0:
        interpolate_state(workspace.vectors, fraction, workspace.machine.registers)
        evaluate_rates(workspace, workspace.vectors[TRIAL_RATE], workspace.jacobians[END, :0])
        margin = workspace.switch_status[MARGIN, switch]
    return margin - min(workspace.switch_status[0, switch], 0.0)


@inner
def _search_margin(workspace: SolverWorkspace, switch: int, end: float) -> tuple[float, bool]:
    """The first zero crossing in [0, `end`] and True, or else a narrow minimum or `end` and False.

    A grid of five points is refined around its minimum while a parabola there could reach zero.
    """
    low, high, minimum = 0.0, end, end
    for depth in range(30):
        spacing = (high - low) / 4
        before = middle = lowest = math.inf
        vertex = curvature = math.nan
        for index in range(5):
            fraction = low + index * spacing
            margin = _evaluate_margin(workspace, switch, fraction)
            if margin < 0:
                return _refine_crossing(
                    workspace, switch, fraction - spacing, fraction, middle
                ), True
            second_difference = before - 2 * middle + margin
            if index >= 2 and second_difference > 0:
                shift = (before - margin) / (2 * second_difference)
                position, value = fraction + (shift - 1) * spacing, min(before, middle, margin)
                if abs(shift) < 1 and value < lowest:
                    lowest, vertex, curvature = value, position, second_difference
                if depth and middle < min(before, margin) and 1e-4 < position < end - 1e-4:
                    minimum = position
            before, middle = middle, margin
        if not lowest < curvature:
            break
        low, high = max(low, vertex - spacing), min(high, vertex + spacing)
    return minimum, False


@inner
def _refine_crossing(
    workspace: SolverWorkspace, switch: int, low: float, high: float, low_margin: float
) -> float:
    """The Illinois method, with bisection where the margin at `low` is zero or not finite."""
    high_margin, last_side = _evaluate_margin(workspace, switch, high), 0
    low = max(low, 0.0)
    for _ in range(100):
        fraction = (low * high_margin - high * low_margin) / (high_margin - low_margin)
        if not (low_margin > 0 and low <= fraction <= high):
            fraction = (low + high) / 2
        elif min(fraction - low, high - fraction) < RESOLUTION * high:
            return max(fraction, RESOLUTION)
        if high - low < RESOLUTION:
            break
        margin = _evaluate_margin(workspace, switch, fraction)
        if margin == 0 and low_margin > 0:
            return fraction
        if margin < 0:
            high, high_margin = fraction, margin
            low_margin, last_side = low_margin / 2 if last_side < 0 else low_margin, -1
        else:
            low, low_margin = fraction, margin
            high_margin, last_side = high_margin / 2 if last_side > 0 else high_margin, 1
    return max(high, RESOLUTION)
