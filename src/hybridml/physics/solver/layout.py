"""The instruction set and the arrays that Python shares with the compiled solver."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

MAX_SLIDING_SURFACES = 8  # the rates are evaluated on 2**count combinations of modes


class Op(IntEnum):
    """MAX, MIN, ABS and LESS take a mode as their third operand: 0 or 1 fixes the branch."""

    MULTIPLY, ADD, SUBTRACT, DIVIDE, COPY, MAX, MIN, NETWORK, EXP, SQRT, POWER, LOG = range(12)
    ABS, SIN, COS, ATAN, ASIN, TANH, SINH, LESS, EQUAL, WHERE, UNKNOWN = range(12, 23)


class SwitchKind(IntEnum):
    """What happens where a switching function g changes sign. Each kind ends the step there."""

    JUMP = 0  # a comparison: the rates are discontinuous
    ROOT = 1  # the base of a fractional power reaches zero
    KINK = 2  # min, max or abs: the Jacobian is discontinuous
    PEAK = 3  # the rates are smooth, but may have a narrow feature
    PHASE = 4  # g is the argument of sin or cos, whose change per step is limited instead
    POLE = 5  # g is a denominator, whose zero is approached geometrically instead


class CodeSection(NamedTuple):
    code: np.ndarray  # (instructions, 6): operation, result, three operands, weight tape offset
    results: np.ndarray  # (results,): registers
    # (unknowns, 3): the registers of the Newton iterate, the unknown's value and a residual.
    # The two registers after the iterate hold its initial value and the last solution.
    unknowns: np.ndarray


class Machine(NamedTuple):
    registers: np.ndarray  # the states, constants and inputs come first
    weights: np.ndarray
    tape: np.ndarray  # (registers, 4): three partial derivatives and the adjoint
    weight_tape: np.ndarray  # the derivative of each NETWORK instruction in its weights


class SolverWorkspace(NamedTuple):
    """Preallocated arrays. A gradient has `width` entries: by state, then by parameter."""

    machine: Machine
    rates: CodeSection
    starts: CodeSection
    events: CodeSection  # all states after a row's events; empty if there are none
    outputs: CodeSection
    vectors: np.ndarray  # (13, states): the six stages, then the rows named below
    jacobians: np.ndarray  # (3, states or outputs, width)
    sensitivity: np.ndarray  # (states, width); the first `states` columns are unused
    matrix: np.ndarray  # (2 states, 2 states + width), for linear solves
    newton_vectors: np.ndarray  # (4, unknowns)
    newton_matrix: np.ndarray  # (unknowns, unknowns + width)
    # (switches, 3): the kind, the register of g, and the register of the mode. For a ROOT, the
    # two registers after the mode hold the threshold of the base and its lowest valid value.
    switches: np.ndarray
    switch_status: np.ndarray  # (12, switches)
    surfaces: np.ndarray  # (4, sliding surfaces)
    surface_gradients: np.ndarray  # (4, sliding surfaces + 1, width)
    corner_rates: np.ndarray  # (2**sliding surfaces, states)
    scalars: np.ndarray  # (4,)


STATE, RATE, PEAK, SCRATCH, TRIAL_RATE, OLD_RATE, RATE_MAGNITUDE = range(6, 13)  # of `vectors`
THIRD, END, OUTPUT = range(3)  # planes of `SolverWorkspace.jacobians`
TOLERANCE, TIME_SCALE, SURFACE_COUNT, FAILED_EQUATION = range(4)  # `scalars`


def allocate_workspace(
    machine: Machine,
    sections: tuple[CodeSection, CodeSection, CodeSection, CodeSection],
    switches: np.ndarray,
    width: int,
) -> SolverWorkspace:
    state_count, output_count = len(sections[0].results), len(sections[-1].results)
    unknown_count = max(len(section.unknowns) for section in sections)
    surface_count = min(int((switches[:, 0] <= SwitchKind.ROOT).sum()), MAX_SLIDING_SURFACES)
    return SolverWorkspace(
        machine,
        *sections,
        np.zeros((13, state_count)),
        np.zeros((3, max(state_count, output_count), width)),
        np.zeros((state_count, width)),
        np.zeros((2 * state_count, 2 * state_count + width)),
        np.zeros((4, unknown_count)),
        np.zeros((unknown_count, unknown_count + width)),
        switches,
        np.zeros((12, len(switches))),
        np.zeros((4, surface_count)),
        np.zeros((4, surface_count + 1, width)),
        np.zeros((2**surface_count, state_count)),
        np.zeros(4),
    )
