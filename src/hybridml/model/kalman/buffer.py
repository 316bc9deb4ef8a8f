"""The filter's step, on a buffer of a run's latest rows with their estimates.

A row's prediction comes from exactly the measurements that are due by that row, each applied at
its sampling time. So when one becomes due, the estimates of all later rows are computed again.
"""

import numpy as np

from hybridml.kernels.online.arrays import (
    LENGTH,
    Floats,
    MutableFloats,
    append_slot,
    copy_values,
    drop_oldest,
    get_slot,
)
from hybridml.kernels.online.records import ACCEPTED, ALREADY_MEASURED, NO_RECENT_ROW, QUEUE_FULL
from hybridml.model.kalman.algebra import (
    apply_samples,
    average_items,
    compute_noise_variance,
    fill_values,
    project_covariance,
)
from hybridml.model.kalman.layout import (
    DUE,
    FIRST_SAMPLE,
    FIRST_VARIANCE,
    HAS_EVENTS,
    HAS_LOST_SAMPLE,
    IS_AFTER_START,
    IS_BEFORE_START,
    LATE_START_POSITION,
    LATE_START_REPORT,
    LATE_START_TIME,
    NOT_DUE,
    REPORT_TIME,
    ROW_POSITION,
    RUN_TIME,
    SAMPLE_SIZE,
    SAMPLE_STATUS,
    SAMPLE_VALUE,
    STALE_COUNT,
    START_VALUE,
    TABLE_TIME,
    FilterParameters,
    FilterState,
)
from hybridml.model.kalman.transition import advance_estimate, compute_constant, start_estimate


def advance_filter(
    parameters: FilterParameters, state: FilterState, row: Floats, outputs: MutableFloats
) -> bool:
    """Add a row, unless its time is NaN. Returns whether the buffer is full."""
    if np.isnan(row[RUN_TIME]):
        count = parameters.output_count + len(parameters.is_logarithmic)
        fill_values(outputs, np.nan, FIRST_VARIANCE + 3 * parameters.target_count + count)
        return False
    ring, has_start_value = state.tracked_ring, read_start_values(parameters, state, row)
    mark_due_samples(parameters, state, row)
    if ring[LENGTH] > 0 and has_start_value:  # a replicate changes the start
        for index in range(ring[LENGTH]):
            state.tracked_rows[find_slot(state, index), HAS_EVENTS] = 0.0
        start_estimate(parameters, state, row, state.tracked_estimates[find_slot(state, 0)])
        state.progress[STALE_COUNT] = ring[LENGTH] - 1
    for index in range(ring[LENGTH] - int(state.progress[STALE_COUNT]), ring[LENGTH]):
        update_estimate(parameters, state, index)
    state.progress[STALE_COUNT] = 0.0

    if ring[LENGTH] == len(state.tracked_rows) and is_oldest_waiting(
        state, parameters.target_count
    ):
        state.progress[HAS_LOST_SAMPLE] = 1.0  # only a buffer that cannot grow is ever full here
    slot = append_slot(ring, len(state.tracked_rows))
    copy_values(state.tracked_rows[slot], row, parameters.row_size)
    if ring[LENGTH] == 1:
        start_estimate(parameters, state, row, state.tracked_estimates[slot])
    else:
        update_estimate(parameters, state, ring[LENGTH] - 1)
    write_outputs(parameters, state, row, state.tracked_estimates[slot], outputs)
    while state.tracked_rows[find_slot(state, 0), RUN_TIME] < row[RUN_TIME] - parameters.horizon:
        if is_oldest_waiting(state, parameters.target_count):
            break
        drop_oldest(ring, len(state.tracked_rows))
    return ring[LENGTH] == len(state.tracked_rows)


def find_slot(state: FilterState, index: int) -> int:
    return get_slot(state.tracked_ring, len(state.tracked_rows), index)


def is_waiting(sample: Floats) -> bool:
    return bool(sample[SAMPLE_STATUS] == NOT_DUE and not np.isnan(sample[SAMPLE_VALUE]))


def is_oldest_waiting(state: FilterState, target_count: int) -> bool:
    row, count = state.tracked_rows[find_slot(state, 0)], 0
    for target in range(target_count):
        count += is_waiting(row[FIRST_SAMPLE + target * SAMPLE_SIZE :])
    return count > 0


def is_sample_due(
    parameters: FilterParameters, time: float, position: float, report_time: float, row: Floats
) -> bool:
    """Whether `row` may use a sample. A report time before the sample's `time` counts as blank."""
    if report_time >= time:
        return bool(row[TABLE_TIME] >= report_time and row[TABLE_TIME] > time)
    return bool(row[ROW_POSITION] >= position + parameters.delay)


def read_start_values(parameters: FilterParameters, state: FilterState, row: Floats) -> bool:
    """Whether the row has one. If it was sampled after the start, it is due like a measurement."""
    has_start_value = False
    for target in range(parameters.target_count):
        sample = row[FIRST_SAMPLE + target * SAMPLE_SIZE :]
        if sample[SAMPLE_STATUS] == START_VALUE:
            has_start_value = True
            if row[IS_AFTER_START] > 0:
                state.progress[LATE_START_TIME] = row[TABLE_TIME]
                state.progress[LATE_START_POSITION] = row[ROW_POSITION]
                state.progress[LATE_START_REPORT] = sample[REPORT_TIME]
    return has_start_value


def mark_due_samples(parameters: FilterParameters, state: FilterState, row: Floats) -> None:
    """Mark the samples that become due at the new `row`, and the later estimates as stale."""
    count = state.tracked_ring[LENGTH]
    for index in range(count):
        old = state.tracked_rows[find_slot(state, index)]
        old[RUN_TIME] = min(old[RUN_TIME], row[RUN_TIME])  # a sample may lie past the last row
        for target in range(parameters.target_count):
            sample = old[FIRST_SAMPLE + target * SAMPLE_SIZE :]
            if is_waiting(sample) and is_sample_due(
                parameters, old[TABLE_TIME], old[ROW_POSITION], sample[REPORT_TIME], row
            ):
                sample[SAMPLE_STATUS] = DUE
                state.progress[STALE_COUNT] = max(state.progress[STALE_COUNT], count - 1 - index)


def update_estimate(parameters: FilterParameters, state: FilterState, index: int) -> None:
    """Compute the estimate of the buffer's row `index` from that of the previous row."""
    previous, slot = find_slot(state, index - 1), find_slot(state, index)
    start, estimate = state.tracked_rows[previous], state.tracked_estimates[slot]
    copy_values(estimate, state.tracked_estimates[previous], parameters.estimate_size)
    apply_samples(parameters, state, start, estimate)
    advance_estimate(parameters, state, start, state.tracked_rows[slot], estimate)


def write_outputs(
    parameters: FilterParameters,
    state: FilterState,
    row: Floats,
    estimate: Floats,
    outputs: MutableFloats,
) -> None:
    time, position = state.progress[LATE_START_TIME], state.progress[LATE_START_POSITION]
    is_known = is_sample_due(parameters, time, position, state.progress[LATE_START_REPORT], row)
    outputs[IS_BEFORE_START] = not (np.isnan(time) or is_known)
    outputs[HAS_LOST_SAMPLE] = state.progress[HAS_LOST_SAMPLE]
    count, members = parameters.target_count, parameters.member_count
    results, means = outputs[FIRST_VARIANCE:], outputs[FIRST_VARIANCE + 3 * count :]
    for i in range(parameters.output_count):
        values = estimate[parameters.first_output + i :]
        means[i] = average_items(values, parameters.output_count, members)
    for i in range(len(parameters.is_logarithmic)):
        total = 0.0
        for member in range(members):
            total += compute_constant(parameters, member, i, estimate[member * parameters.size :])
        means[parameters.output_count + i] = total / members
    for i in range(count):
        explained = project_covariance(parameters, estimate, i, state.vectors[0])
        results[i] = explained + compute_noise_variance(parameters, i, means[i])
        results[count + i] = row[RUN_TIME] - estimate[parameters.first_time + i]
        results[2 * count + i] = estimate[parameters.first_sign + i]


def add_sample(
    state: FilterState,
    target: int,
    value: float,
    time: float,
    known_at: float,
    target_count: int,
    step: float,
    delay_unit: float,
) -> int:
    """Queue a measurement that was sampled at `time`, and return a status as in `records`.

    `step` is how far a sample may lie past the last row, and `delay_unit` the time of one position.
    """
    ring, row_size = state.tracked_ring, len(state.tracked_rows[0])
    index = ring[LENGTH] - 1
    if index < 0 or time >= state.tracked_rows[find_slot(state, index), TABLE_TIME] + step:
        return NO_RECENT_ROW
    while index >= 0 and state.tracked_rows[find_slot(state, index), TABLE_TIME] > time:
        index -= 1
    if index < 0:
        return NO_RECENT_ROW
    elapsed = time - state.tracked_rows[find_slot(state, index), TABLE_TIME]
    if elapsed > 0:  # the sample gets a row of its own, with the inputs of the previous row
        if ring[LENGTH] == len(state.tracked_rows):
            has_one_estimate = ring[LENGTH] - state.progress[STALE_COUNT] < 2
            if index == 0 or has_one_estimate or is_oldest_waiting(state, target_count):
                return QUEUE_FULL
            index -= 1
        append_slot(ring, len(state.tracked_rows))
        for k in range(ring[LENGTH] - 1 - index):
            source = state.tracked_rows[find_slot(state, ring[LENGTH] - 2 - k)]
            copy_values(
                state.tracked_rows[find_slot(state, ring[LENGTH] - 1 - k)], source, row_size
            )
        index += 1
        state.progress[STALE_COUNT] = max(state.progress[STALE_COUNT] + 1, ring[LENGTH] - index)
        row = state.tracked_rows[find_slot(state, index)]
        row[RUN_TIME] += elapsed
        row[ROW_POSITION] += elapsed / delay_unit
        row[TABLE_TIME], row[HAS_EVENTS] = time, 0.0
        for k in range(target_count):
            row[FIRST_SAMPLE + k * SAMPLE_SIZE + SAMPLE_VALUE] = np.nan
    row = state.tracked_rows[find_slot(state, index)]
    sample = row[FIRST_SAMPLE + target * SAMPLE_SIZE :]
    if not np.isnan(sample[SAMPLE_VALUE]):
        return ALREADY_MEASURED
    sample[SAMPLE_VALUE], sample[REPORT_TIME], sample[SAMPLE_STATUS] = value, known_at, NOT_DUE
    return ACCEPTED
