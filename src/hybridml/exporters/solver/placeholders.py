"""The names that differ between models. `equations.trace_equations` gives their values.

A member's vector holds a point, as `kalman.layout` defines it, then the member's weights, the modes
of the comparisons, the switching functions, and the bands within which those count as zero.
"""

import numpy as np

from hybridml.kernels.online.arrays import Floats, MutableFloats

STATE_COUNT = RESULT_COUNT = WEIGHT_COUNT = MODE_COUNT = SWITCH_COUNT = 0
FIRST_CONSTANT = FIRST_STATE = POINT_SIZE = FIRST_MODE = FIRST_SWITCH = FIRST_BAND = 0
VECTOR_SIZE = 0
CLOCK_INDEX = -1  # of the state for time, if there is one
RUN_DURATION = 1.0  # of the longest training run
LONGEST_STEP = 1.0
STATE_SCALES = np.zeros(0)  # orders of magnitude, for the absolute tolerance
MEMBER_WEIGHTS = np.zeros(0)  # (members × WEIGHT_COUNT,)


def compute_initial_states(x: Floats, outputs: MutableFloats) -> None: ...


def compute_events(x: Floats, outputs: MutableFloats) -> None: ...


def compute_rates(x: Floats, outputs: MutableFloats) -> None: ...


def compute_switches(x: Floats, outputs: MutableFloats) -> None: ...


def compute_results(x: Floats, outputs: MutableFloats) -> None: ...
