"""The history's step: counts time in training steps, fills blanks, and computes the windows."""

from typing import NamedTuple

import numpy as np

from hybridml.kernels.online.arrays import (
    LENGTH,
    Floats,
    Integers,
    MutableFloats,
    MutableIntegers,
    append_slot,
    copy_values,
    drop_oldest,
    get_slot,
)

MAX_FILLED_TICKS = 5  # a sensor that is blank for longer is out of service
TICK_RESOLUTION = 2.0**-24  # sums of its multiples are exact
TICK_TOLERANCE = 1e-3  # absorbs the rounding up in a sum of fractional ticks

# The inputs. The columns follow them.
ROW_TIME, IS_EXCLUDED, FIRST_COLUMN = range(3)
# `HistoryState.counters`. A tick is one training step. CLOCK counts a gap for its duration, and
# ROW_NUMBER counts an isolated gap for one tick. IS_SPARSE: this row and the last follow gaps.
ROW_NUMBER, CLOCK, IS_SPARSE, FOLLOWS_GAP, LATEST_TIME = range(5)
# The outputs, of which the first three are the counters. The windows follow them.
IS_RESTART, IS_COMPLETE, MISSING_FRACTION, INTERPOLATION_VARIANCE, FIRST_WINDOW = range(3, 8)


class HistoryParameters(NamedTuple):
    step: float  # these three are as in `Timeline`
    gap: float
    jitter: float
    has_time: bool  # otherwise the time is the row's number
    holds_values: bool  # until the next reading, without limit, as balances do
    column_count: int
    reach: int  # the oldest tick that a window reads
    usual_ticks: float  # interpolating across a longer span adds to the variance
    windows: Integers  # (windows, 3): the column, the lag and the width
    variance_weights: Floats  # (windows,)


class HistoryState(NamedTuple):
    counters: MutableFloats
    raw_values: MutableFloats  # (columns,): the last row as it was given
    filled_values: MutableFloats  # (columns,): NaN where a blank could not be filled
    blank_ticks: MutableFloats  # (columns,): since the last reading
    # The uninterrupted rows that the windows may read.
    buffer_ring: MutableIntegers
    buffer_clock: MutableFloats
    buffer_values: MutableFloats  # (slots, columns)


def create_history_state(column_count: int, capacity: int = 8) -> HistoryState:
    return HistoryState(
        np.array([-1, -1, 0, 0, -np.inf]),
        np.full(column_count, np.nan),
        np.full(column_count, np.nan),
        np.zeros(column_count),
        np.zeros(2, np.int64),
        np.zeros(capacity),
        np.zeros((capacity, column_count)),
    )


def advance_history(
    parameters: HistoryParameters, state: HistoryState, inputs: Floats, outputs: MutableFloats
) -> bool:
    """Add a row. Returns whether the buffer is full."""
    ring, capacity = state.buffer_ring, len(state.buffer_clock)
    step = inputs[ROW_TIME] - state.counters[LATEST_TIME]
    is_gap = step == np.inf or (step > parameters.gap and not parameters.holds_values)
    is_excluded = inputs[IS_EXCLUDED] > 0
    ticks = count_ticks(parameters, state, inputs[FIRST_COLUMN:], step, is_gap)
    state.counters[LATEST_TIME] = inputs[ROW_TIME]
    copy_values(outputs, state.counters, IS_RESTART)

    was_complete = is_row_complete(state.filled_values, parameters.column_count)
    fill_blanks(parameters, state, inputs[FIRST_COLUMN:], ticks, is_gap, is_excluded)
    is_complete = is_row_complete(state.filled_values, parameters.column_count)
    is_restart = is_gap or not (was_complete and is_complete)
    clock = state.counters[CLOCK]
    if is_restart:
        ring[LENGTH] = 0
    while ring[LENGTH] > 1 and (
        state.buffer_clock[get_slot(ring, capacity, 1)] < clock - parameters.reach
    ):
        drop_oldest(ring, capacity)
    if is_restart or ticks > 0 or parameters.holds_values:  # a duplicate row counts once
        slot = append_slot(ring, capacity)
        state.buffer_clock[slot] = clock
        copy_values(state.buffer_values[slot], state.filled_values, parameters.column_count)

    span = clock - state.buffer_clock[get_slot(ring, capacity, 0)]
    outputs[IS_RESTART] = is_restart
    outputs[IS_COMPLETE] = is_complete
    outputs[MISSING_FRACTION] = max(parameters.reach - span, 0.0) / max(parameters.reach, 1)
    outputs[INTERPOLATION_VARIANCE] = compute_windows(parameters, state, outputs[FIRST_WINDOW:])
    return ring[LENGTH] == capacity


def count_ticks(
    parameters: HistoryParameters, state: HistoryState, values: Floats, step: float, is_gap: bool
) -> float:
    """Advance the counters by the time `step`, and return it in ticks: 0 for a duplicate row."""
    ratio, counters = step / parameters.step, state.counters
    if step == np.inf:
        ticks = 1.0
    elif is_gap:
        ticks = np.rint(ratio)
    elif step == 0:
        # A repeated time with other inputs is a further sample, as when the clocks go back.
        ticks = 0.0
        for i in range(parameters.column_count):
            is_blank = np.isnan(values[i]) and np.isnan(state.raw_values[i])
            if values[i] != state.raw_values[i] and not (is_blank or parameters.holds_values):
                ticks = 1.0
    elif abs(ratio - 1) <= parameters.jitter or not parameters.has_time:
        ticks = 1.0
    else:
        ticks = np.ceil(ratio / TICK_RESOLUTION) * TICK_RESOLUTION
    copy_values(state.raw_values, values, parameters.column_count)
    if ticks > 0:
        is_repeated_gap = is_gap and step < np.inf and counters[FOLLOWS_GAP] > 0
        counters[IS_SPARSE] = is_repeated_gap and parameters.has_time
        counters[FOLLOWS_GAP] = is_gap
    counters[ROW_NUMBER] += 1.0 if is_gap and counters[IS_SPARSE] == 0 else ticks
    counters[CLOCK] += ticks
    return ticks


def fill_blanks(
    parameters: HistoryParameters,
    state: HistoryState,
    values: Floats,
    ticks: float,
    is_gap: bool,
    is_excluded: bool,
) -> None:
    """Hold each last reading for a limited time, but not across a gap or an excluded row."""
    for i in range(parameters.column_count):
        is_blank = np.isnan(values[i])
        state.blank_ticks[i] = state.blank_ticks[i] + ticks if is_blank else 0.0
        is_expired = state.blank_ticks[i] > MAX_FILLED_TICKS + TICK_TOLERANCE
        if is_excluded:
            state.filled_values[i] = np.nan
        elif not is_blank or is_gap or (is_expired and not parameters.holds_values):
            state.filled_values[i] = values[i]


def is_row_complete(values: Floats, size: int) -> bool:
    blank_count = 0
    for i in range(size):
        blank_count += np.isnan(values[i])
    return blank_count == 0


def compute_windows(
    parameters: HistoryParameters, state: HistoryState, means: MutableFloats
) -> float:
    """Set each window's mean at the buffer's last row. The first row pads the missing past.

    Between rows, values are linear or held. The result is proportional to the variance that this
    adds: the weighted product of the distances to both rows, where those are unusually far apart.
    """
    ring, clock, capacity = state.buffer_ring, state.buffer_clock, len(state.buffer_clock)
    last, variance = ring[LENGTH] - 1, 0.0
    present = clock[get_slot(ring, capacity, last)]
    for j in range(len(parameters.windows)):
        column, lag = parameters.windows[j, 0], parameters.windows[j, 1]
        width, total = parameters.windows[j, 2], 0.0
        for offset in range(lag, lag + width):
            time = present - offset
            left = get_slot(ring, capacity, max(last - offset, 0))
            if clock[left] != time:  # a search is needed only near irregular rows
                index = find_last_row_before(ring, clock, capacity, time + TICK_TOLERANCE)
                left = get_slot(ring, capacity, index)
                distance = time - clock[left]
                if distance > TICK_TOLERANCE and not parameters.holds_values:
                    right = get_slot(ring, capacity, index + 1)
                    span = clock[right] - clock[left]
                    rise = state.buffer_values[right, column] - state.buffer_values[left, column]
                    total += rise * distance / span
                    if span > parameters.usual_ticks:
                        variance += parameters.variance_weights[j] * distance * (span - distance)
            total += state.buffer_values[left, column]
        means[j] = total / width
    return variance


def find_last_row_before(ring: Integers, clock: Floats, capacity: int, time: float) -> int:
    """The index in the ring buffer by bisection, or 0 if no row is earlier than `time`."""
    low, high = 0, ring[LENGTH]
    while high - low > 1:
        middle = (low + high) // 2
        if clock[get_slot(ring, capacity, middle)] < time:
            low = middle
        else:
            high = middle
    return low
