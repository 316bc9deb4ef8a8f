"""The feedback's parameters and state, and the records that wait for their measurements."""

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

# A record is one predicted row. POSITION is in the delay's unit, and TICK in training steps. KEY
# identifies the row's inputs. Targets are standardized. IS_NEW: it is no training measurement.
RECORD_TIME, POSITION, TICK, KEY, KNOWN_AT, MEASURED, IS_NEW, CENTRE, ERROR_SIZE, WIDTH_FACTOR = (
    range(10)
)
# Its regressors follow, as `RegressorLayout` describes them, and then each regression's prediction.
FIRST_REGRESSOR, MECHANISM_REGRESSOR, STATIC_REGRESSOR, FIRST_INPUT_REGRESSOR = range(10, 14)
# `FeedbackState.latest`. RUN_LENGTH counts consecutive measurements.
LATEST_TICK, RUN_LENGTH, LOG_WIDTH_FACTOR, HAS_REPORT_TIMES = range(4)
ACCEPTED, NO_RECENT_ROW, ALREADY_MEASURED, QUEUE_FULL = range(4)


class FeedbackParameters(NamedTuple):
    """See `FeedbackFilter` for the fields that it shares."""

    delay: float
    spacing: float
    usual_age: float
    knee: float  # 0 for none
    has_mechanism: bool
    static_error: float
    width_rate: float
    horizon: int  # in ticks: how long a record is retained for `add_measurement`
    band: Floats  # the lowest and highest score that a width factor of 1 covers, and the miss rate
    target_scale: Floats
    input_scale: Floats
    input_count: int
    curves: Floats  # has no rows if no regression reads the tanh units
    unit_count: int
    first_candidate: int  # in a record
    record_size: int
    training_keys: Floats  # ascending
    key_tolerance: float
    # One item for each regression.
    on_static: Integers
    forgetting: Floats
    starts: Integers  # in the arrays below and in the weights, followed by their length
    # The regressions' arrays, concatenated.
    columns: Integers
    prior: Floats
    drift: Floats


class FeedbackState(NamedTuple):
    latest: MutableFloats
    screen: MutableFloats  # these two are for `replace_outlier`
    forecast_errors: MutableFloats
    past: MutableFloats  # (2, past regressors): measurements minus the mechanism, and the static
    errors: (
        MutableFloats  # (4, regressions): the blend's running errors, counts, the width's, counts
    )
    weights: MutableFloats
    covariances: MutableFloats  # as in `regression`, concatenated
    noise: MutableFloats  # (regressions, 2)
    scratch: MutableFloats  # (2, record size)
    pending_ring: MutableIntegers  # the measured records that are not yet due, by their ticks
    pending_records: MutableFloats
    recent_ring: MutableIntegers  # the records within the horizon
    recent_records: MutableFloats


def standardize_target(parameters: FeedbackParameters, value: float) -> float:
    if parameters.knee > 0:
        value = np.arcsinh(value / parameters.knee)
    return float((value - parameters.target_scale[0]) / parameters.target_scale[1])


def set_measurement(
    parameters: FeedbackParameters, record: MutableFloats, value: float, known_at: float
) -> None:
    """A report time before the row's time counts as blank."""
    keys, key = parameters.training_keys, record[KEY] + value
    low, high = 0, len(parameters.training_keys)
    while low < high:
        middle = (low + high) // 2
        if keys[middle] < key - parameters.key_tolerance:
            low = middle + 1
        else:
            high = middle
    is_seen = (
        low < len(parameters.training_keys) and abs(keys[low] - key) <= parameters.key_tolerance
    )
    record[MEASURED], record[IS_NEW] = standardize_target(parameters, value), not is_seen
    record[KNOWN_AT] = known_at if known_at >= record[RECORD_TIME] else np.nan


def enqueue_record(parameters: FeedbackParameters, state: FeedbackState, record: Floats) -> None:
    """Insert a measured record among the pending ones, unless it is a duplicate row's."""
    ring, capacity, size = state.pending_ring, len(state.pending_records), parameters.record_size
    index = ring[LENGTH]
    while index > 0:
        previous = state.pending_records[get_slot(ring, capacity, index - 1)]
        if previous[TICK] == record[TICK] and previous[MEASURED] == record[MEASURED]:
            return
        if previous[TICK] <= record[TICK]:
            break
        index -= 1
    slot = append_slot(ring, capacity)
    for i in range(ring[LENGTH] - 1 - index):
        source = get_slot(ring, capacity, ring[LENGTH] - 2 - i)
        copy_values(state.pending_records[slot], state.pending_records[source], size)
        slot = source
    copy_values(state.pending_records[slot], record, size)
    if not np.isnan(record[KNOWN_AT]):
        state.latest[HAS_REPORT_TIMES] = 1.0


def dequeue_record(parameters: FeedbackParameters, state: FeedbackState, index: int) -> None:
    ring, capacity, size = state.pending_ring, len(state.pending_records), parameters.record_size
    for i in range(index):
        slot, source = get_slot(ring, capacity, index - i), get_slot(ring, capacity, index - i - 1)
        copy_values(state.pending_records[slot], state.pending_records[source], size)
    drop_oldest(ring, capacity)


def retain_record(parameters: FeedbackParameters, state: FeedbackState, record: Floats) -> None:
    """Add a record to the recent ones, in place of the last if it is a duplicate row's."""
    ring, capacity = state.recent_ring, len(state.recent_records)
    if ring[LENGTH] > 0 and (
        state.recent_records[get_slot(ring, capacity, ring[LENGTH] - 1), TICK] == record[TICK]
    ):
        ring[LENGTH] -= 1
    while ring[LENGTH] >= parameters.horizon and (
        record[TICK] - state.recent_records[get_slot(ring, capacity, 0), TICK] >= parameters.horizon
    ):
        drop_oldest(ring, capacity)
    copy_values(state.recent_records[append_slot(ring, capacity)], record, parameters.record_size)


def add_measurement(
    parameters: FeedbackParameters,
    state: FeedbackState,
    value: float,
    time: float,
    known_at: float,
    step: float,
    gap: float,
) -> int:
    """Queue a measurement of the last row at or before `time`, and return a status.

    `step` and `gap` are as in `Timeline`. `known_at` is NaN where the delay applies.
    """
    ring, capacity = state.recent_ring, len(state.recent_records)
    for age in range(ring[LENGTH]):
        record = state.recent_records[get_slot(ring, capacity, ring[LENGTH] - 1 - age)]
        if record[RECORD_TIME] <= time:
            # After the last row, a sample may belong to a row that has not come yet.
            if time - record[RECORD_TIME] >= (step if age == 0 else gap):
                return NO_RECENT_ROW
            if not np.isnan(record[MEASURED]):
                return ALREADY_MEASURED
            if state.pending_ring[LENGTH] == len(state.pending_records):
                return QUEUE_FULL
            if not np.isnan(record[STATIC_REGRESSOR]):  # a row without a prediction has no error
                known_at = record[KNOWN_AT] if np.isnan(known_at) else known_at
                set_measurement(parameters, record, value, known_at)
                enqueue_record(parameters, state, record)
            return ACCEPTED
    return NO_RECENT_ROW
