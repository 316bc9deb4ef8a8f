"""The free run of balances as a step function, for a run whose start values come on its first row.

`predict` solves whole tables at once instead, and can also fit start values that come later.
"""

from typing import NamedTuple

import numpy as np

from hybridml.exporters.solver.integrator import solve_member
from hybridml.exporters.solver.placeholders import (
    FIRST_CONSTANT,
    FIRST_STATE,
    POINT_SIZE,
    RESULT_COUNT,
    STATE_COUNT,
)
from hybridml.kernels.online.arrays import Floats, Integers, MutableFloats, copy_values
from hybridml.model.kalman.algebra import fill_values
from hybridml.model.kalman.layout import FIRST_POINT_INPUT, HAS_EVENTS, RUN_TIME

# The roles of the inputs. A blank holds the last value, but is 0 for an event.
HELD_INPUT, EVENT_INPUT, CLOCK_INPUT, START_INPUT, MEASURED_START_INPUT = range(5)
# `FreeRunState.progress`. FIRST_ROW_TIME is that of the first row at or after START_TIME.
IS_RUNNING, HAS_DIVERGED, TIME_ORIGIN, START_TIME, FIRST_ROW_TIME = range(5)
# The outputs, after RUN_TIME. The filled inputs follow, and then each member's results.
ELAPSED_TIME, IS_FIRST_ROW, FIRST_FILLED_INPUT = range(1, 4)


class FreeRunParameters(NamedTuple):
    roles: Integers  # (inputs,)
    constants: Floats  # (members, constants); the last member is the bare equations
    state_indices: Integers  # among the results
    has_explicit_start: bool  # otherwise the run starts on the first row with a start value
    is_dated: bool  # times then count from the first row


class FreeRunState(NamedTuple):
    progress: MutableFloats
    last_point: MutableFloats
    start_values: MutableFloats  # (inputs, 3): the time, the sum and the count of the readings
    member_states: MutableFloats  # (members, states); infinite after a failure


def create_free_run_state(parameters: FreeRunParameters, start_time: float | None) -> FreeRunState:
    (member_count, constant_count), state_count = (
        parameters.constants.shape,
        len(parameters.state_indices),
    )
    return FreeRunState(
        np.array([0, 0, np.nan, start_time, np.nan], float),
        np.full(FIRST_POINT_INPUT + len(parameters.roles) + constant_count + state_count, np.nan),
        np.zeros((len(parameters.roles), 3)),
        np.zeros((member_count, state_count)),
    )


def advance_free_run(
    parameters: FreeRunParameters, state: FreeRunState, inputs: Floats, outputs: MutableFloats
) -> bool:
    """`inputs` are the time and the equations' inputs. Outputs are NaN until the run starts."""
    point = np.zeros(POINT_SIZE)
    progress, count = state.progress, len(parameters.roles)
    if np.isnan(progress[TIME_ORIGIN]):
        progress[TIME_ORIGIN] = inputs[0] if parameters.is_dated else 0.0
    time = inputs[0] - progress[TIME_ORIGIN]
    point[RUN_TIME], point[HAS_EVENTS] = time, 1.0
    is_complete = fill_inputs(parameters, state, inputs[1:], point)
    if np.isnan(progress[FIRST_ROW_TIME]) and time >= progress[START_TIME]:
        progress[FIRST_ROW_TIME] = time
    is_first_row = time == progress[FIRST_ROW_TIME]
    if is_complete and is_first_row and (progress[IS_RUNNING] == 0 or time == progress[START_TIME]):
        start_run(parameters, state, point)

    results = outputs[FIRST_FILLED_INPUT + count :]
    if progress[IS_RUNNING] > 0:
        outputs[RUN_TIME], outputs[ELAPSED_TIME] = time, time - progress[START_TIME]
        outputs[IS_FIRST_ROW] = is_first_row
        copy_values(outputs[FIRST_FILLED_INPUT:], point[FIRST_POINT_INPUT:], count)
        advance_members(parameters, state, point, results)
    else:
        size = FIRST_FILLED_INPUT + count + len(parameters.constants) * RESULT_COUNT
        fill_values(outputs, np.nan, size)
    copy_values(state.last_point, point, POINT_SIZE)
    return False


def fill_inputs(
    parameters: FreeRunParameters, state: FreeRunState, values: Floats, point: MutableFloats
) -> bool:
    """Set the point's inputs, and the start time once it is known. Returns whether none is NaN."""
    time, filled, blank_count, given_count = point[RUN_TIME], point[FIRST_POINT_INPUT:], 0, 0
    for i in range(len(parameters.roles)):
        role = parameters.roles[i]
        filled[i] = time if role == CLOCK_INPUT else values[i]
        if role >= START_INPUT:
            given_count += not np.isnan(values[i])
        elif np.isnan(filled[i]):
            filled[i] = 0.0 if role == EVENT_INPUT else state.last_point[FIRST_POINT_INPUT + i]
            blank_count += np.isnan(filled[i])
    can_start = parameters.has_explicit_start or (blank_count == 0 and given_count > 0)
    if np.isnan(state.progress[START_TIME]) and can_start:
        state.progress[START_TIME] = time
    is_start = time == state.progress[START_TIME]
    for i in range(len(parameters.roles)):
        role, readings = parameters.roles[i], state.start_values[i]
        if role >= START_INPUT:  # the mean at the start, or else at the first time with a value
            is_new = readings[2] == 0 or readings[0] != time
            is_eligible = is_start or (role == START_INPUT and readings[2] == 0)
            if is_new and is_eligible and not np.isnan(values[i]):
                readings[0], readings[1], readings[2] = time, values[i], 1.0
            elif not (is_new or np.isnan(values[i])):
                readings[1] += values[i]
                readings[2] += 1.0
            filled[i] = readings[1] / readings[2] if readings[2] > 0 else np.nan
            blank_count += readings[2] == 0
    return blank_count == 0


def start_run(parameters: FreeRunParameters, state: FreeRunState, point: Floats) -> None:
    """Make `state.last_point` the run's start. A replicate of the first row repeats this."""
    start, time = state.last_point, state.progress[START_TIME]
    is_earlier = time < point[RUN_TIME]
    if state.progress[IS_RUNNING] == 0:
        if np.isnan(start[RUN_TIME]) or not is_earlier:
            copy_values(start, point, POINT_SIZE)
        start[RUN_TIME], start[HAS_EVENTS] = time, is_earlier
    for i in range(len(parameters.roles)):
        role, k = parameters.roles[i], FIRST_POINT_INPUT + i
        if role >= CLOCK_INPUT:
            start[k] = time if role == CLOCK_INPUT else point[k]
        elif role == EVENT_INPUT and is_earlier:
            start[k] = 0.0
    for member in range(len(parameters.constants)):
        fill_values(state.member_states[member], np.nan, STATE_COUNT)
    state.progress[IS_RUNNING] = 1.0


def advance_members(
    parameters: FreeRunParameters, state: FreeRunState, end: MutableFloats, results: MutableFloats
) -> None:
    """The run has diverged if half of the members with learned terms have failed."""
    start, failure_count = state.last_point, 0
    counted = max(len(parameters.constants) - 1, 1)
    for member in range(len(parameters.constants)):
        states, own = state.member_states[member], results[member * RESULT_COUNT :]
        copy_values(
            start[FIRST_CONSTANT:], parameters.constants[member], FIRST_STATE - FIRST_CONSTANT
        )
        copy_values(
            end[FIRST_CONSTANT:], parameters.constants[member], FIRST_STATE - FIRST_CONSTANT
        )
        copy_values(start[FIRST_STATE:], states, STATE_COUNT)
        solve_member(member, start, end, own)
        for i in range(STATE_COUNT):
            value = own[parameters.state_indices[i]]
            states[i] = np.inf if np.isnan(value) else value
        failure_count += member < counted and states[0] == np.inf
    state.progress[HAS_DIVERGED] = 2 * failure_count >= counted


class PeakState(NamedTuple):
    peaks: MutableFloats


def advance_peaks(
    parameters: None, state: PeakState, inputs: Floats, outputs: MutableFloats
) -> bool:
    """The largest value of each input so far."""
    for i in range(len(state.peaks)):
        if inputs[i] > state.peaks[i]:
            state.peaks[i] = inputs[i]
        outputs[i] = state.peaks[i]
    return False
