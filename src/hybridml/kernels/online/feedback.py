"""The feedback's step: learns from the measurements that have become due, and predicts a row."""

import numpy as np

from hybridml.kernels.online.arrays import (
    LENGTH,
    Floats,
    MutableFloats,
    add_scaled,
    clip_value,
    copy_values,
    get_slot,
)
from hybridml.kernels.online.records import (
    CENTRE,
    ERROR_SIZE,
    FIRST_INPUT_REGRESSOR,
    FIRST_REGRESSOR,
    HAS_REPORT_TIMES,
    IS_NEW,
    KNOWN_AT,
    LATEST_TICK,
    LOG_WIDTH_FACTOR,
    MEASURED,
    MECHANISM_REGRESSOR,
    POSITION,
    RECORD_TIME,
    RUN_LENGTH,
    STATIC_REGRESSOR,
    TICK,
    WIDTH_FACTOR,
    FeedbackParameters,
    FeedbackState,
    dequeue_record,
    enqueue_record,
    retain_record,
    set_measurement,
    standardize_target,
)
from hybridml.kernels.online.regression import (
    DEFERRED_COUNT,
    RIDGE_INTERVAL,
    apply_deferred_updates,
    restore_prior,
    update_regression,
)
from hybridml.kernels.online.screening import (
    OUTLIER_INNOVATION,
    PAST_REGRESSOR_COUNT,
    PAST_VALUE_COUNT,
    append_past_value,
    replace_outlier,
    update_mean_error,
)

RANKING_RATE = 0.005  # of the running errors that weight the blend
WIDTH_RATE = 0.04  # of the running errors that set the interval's width
BLEND_EXPONENT = 10  # a regression's weight is its recent error to this negative power
MIN_STALE_FACTOR = 1.5  # with no recent measurement, an interval is at least this much wider
MAX_RUN_SPACING = 2.5  # in units of `spacing`; a longer interval ends a run of measurements

# The inputs start as a record does, but in the user's units. The windows follow them.
MECHANISM_INPUT, STATIC_INPUT, FIRST_WINDOW_INPUT = range(6, 9)
# The outputs start as a record does. Each regression's prediction follows them, then its weight.
MEASUREMENT_AGE, FOLLOWS_OUTLIER, FIRST_CANDIDATE_OUTPUT = range(10, 13)


def advance_feedback(
    parameters: FeedbackParameters, state: FeedbackState, inputs: Floats, outputs: MutableFloats
) -> bool:
    """Add a row. Returns whether a ring buffer is full."""
    learn_due_measurements(parameters, state, inputs[RECORD_TIME], inputs[POSITION])
    record, age = state.scratch[0], inputs[TICK] - state.latest[LATEST_TICK]
    copy_values(record, inputs, IS_NEW)
    set_regressors(parameters, state, inputs, record, age)
    predict_record(parameters, state, record, age, outputs[FIRST_CANDIDATE_OUTPUT:])
    record[IS_NEW] = 1.0
    if not np.isnan(inputs[MEASURED]):
        set_measurement(parameters, record, inputs[MEASURED], inputs[KNOWN_AT])
        enqueue_record(parameters, state, record)
    if parameters.horizon > 0:
        retain_record(parameters, state, record)
    copy_values(outputs, record, FIRST_REGRESSOR)
    outputs[MEASUREMENT_AGE] = age
    outputs[FOLLOWS_OUTLIER] = not np.isnan(state.screen[OUTLIER_INNOVATION])
    is_queue_full = state.pending_ring[LENGTH] == len(state.pending_records)
    return bool(is_queue_full or state.recent_ring[LENGTH] == len(state.recent_records))


def learn_due_measurements(
    parameters: FeedbackParameters, state: FeedbackState, time: float, position: float
) -> None:
    index, ring = 0, state.pending_ring
    while index < ring[LENGTH]:
        record = state.pending_records[get_slot(ring, len(state.pending_records), index)]
        if np.isnan(record[KNOWN_AT]):
            is_due = position >= record[POSITION] + parameters.delay
        else:
            is_due = time >= record[KNOWN_AT] and time > record[RECORD_TIME]
        if is_due:
            learn_measurement(parameters, state, record)
            dequeue_record(parameters, state, index)
        elif state.latest[HAS_REPORT_TIMES] > 0:
            index += 1
        else:
            break


def learn_measurement(parameters: FeedbackParameters, state: FeedbackState, record: Floats) -> None:
    latest, measured, static_value = state.latest, record[MEASURED], record[STATIC_REGRESSOR]
    # A result may be reported out of order, which must not decrease the clock.
    ticks = max(record[TICK] - latest[LATEST_TICK], 0.0)
    elapsed = min(ticks / parameters.spacing, 100.0)
    latest[LATEST_TICK] = max(record[TICK], latest[LATEST_TICK])
    is_consecutive = elapsed <= MAX_RUN_SPACING
    latest[RUN_LENGTH] = latest[RUN_LENGTH] + 1 if is_consecutive else 1.0
    screen, forecast_errors = state.screen, state.forecast_errors
    value = replace_outlier(
        measured, static_value, is_consecutive, parameters.static_error, screen, forecast_errors
    )
    for k in range(2):
        append_past_value(state.past[k], value - record[MECHANISM_REGRESSOR + k])
    value = value if np.isnan(screen[OUTLIER_INNOVATION]) else np.nan
    # At the training rate, forgetting is per measurement; at any other, it follows the clock.
    duration = 1.0 if np.floor(ticks) == ticks else elapsed
    update_regressions(parameters, state, record, value, elapsed, duration)
    # Errors on the static model's training rows are biased low, so they are not scored.
    if record[IS_NEW] > 0 and not np.isnan(static_value):
        update_errors(parameters, state, record[parameters.first_candidate :], value)
        score = (measured - record[CENTRE]) / record[ERROR_SIZE] / record[WIDTH_FACTOR]
        if not np.isnan(score):
            # Adaptive conformal inference: the miss rate converges for any sequence of scores.
            is_miss = score < parameters.band[0] or score > parameters.band[1]
            change = parameters.width_rate * ((1.0 if is_miss else 0.0) - parameters.band[2])
            latest[LOG_WIDTH_FACTOR] = clip_value(latest[LOG_WIDTH_FACTOR] + change, -1.5, 3.0)


def update_regressions(
    parameters: FeedbackParameters,
    state: FeedbackState,
    record: Floats,
    value: float,
    elapsed: float,
    duration: float,
) -> None:
    """The weights drift for `elapsed` spacings. `duration` is the forgetting factor's exponent."""
    regressors, offset = state.scratch[1], 0
    for k in range(len(parameters.forgetting)):
        start, forgetting, noise = parameters.starts[k], parameters.forgetting[k], state.noise[k]
        size = parameters.starts[k + 1] - start
        weights, covariance = state.weights[start:], state.covariances[offset:]
        offset += (size + DEFERRED_COUNT) * size
        for i in range(size):
            covariance[i * size + i] += parameters.drift[start + i] * elapsed
            regressors[i] = record[parameters.columns[start + i]]
        target = value - record[MECHANISM_REGRESSOR + parameters.on_static[k]]
        if update_regression(weights, covariance, noise, regressors, target, size):
            retention = forgetting ** (RIDGE_INTERVAL * duration)
            apply_deferred_updates(covariance, 1 / retention, size)
            if forgetting < 1:
                restore_prior(weights, covariance, noise, parameters.prior[start:], retention, size)


def update_errors(
    parameters: FeedbackParameters, state: FeedbackState, candidates: Floats, value: float
) -> None:
    for i in range(2):
        means, counts = state.errors[2 * i], state.errors[2 * i + 1]
        for k in range(len(parameters.forgetting)):
            if not np.isnan(value - candidates[k]):
                counts[k] += 1
                rate = RANKING_RATE if i == 0 else WIDTH_RATE
                means[k] = update_mean_error(means[k], counts[k], value - candidates[k], rate)


def set_regressors(
    parameters: FeedbackParameters,
    state: FeedbackState,
    inputs: Floats,
    record: MutableFloats,
    age: float,
) -> None:
    mechanism = standardize_target(parameters, inputs[MECHANISM_INPUT])
    record[FIRST_REGRESSOR] = 1.0
    record[MECHANISM_REGRESSOR] = mechanism if parameters.has_mechanism else 0.0
    record[STATIC_REGRESSOR] = standardize_target(parameters, inputs[STATIC_INPUT])
    scaled, count = record[FIRST_INPUT_REGRESSOR:], parameters.input_count
    for i in range(count):
        low, high = parameters.input_scale[2, i], parameters.input_scale[3, i]
        value = clip_value(inputs[FIRST_WINDOW_INPUT + i], low, high)
        scaled[i] = (value - parameters.input_scale[0, i]) / parameters.input_scale[1, i]
    units, unit_count, bias_index = (
        scaled[count:],
        parameters.unit_count,
        len(parameters.curves) - 1,
    )
    if bias_index >= 0:
        copy_values(units, parameters.curves[bias_index], unit_count)
        for i in range(bias_index):
            add_scaled(units, scaled[i], parameters.curves[i], unit_count)
        for i in range(unit_count):
            units[i] = 1 - 2 / (np.exp(2 * units[i]) + 1)  # tanh, in a third of its time
    # A regression that reads past values is skipped unless they are recent.
    is_recent = age <= parameters.usual_age and state.latest[RUN_LENGTH] >= PAST_VALUE_COUNT
    past = units[unit_count:]
    for k in range(2):
        for i in range(PAST_REGRESSOR_COUNT):
            past[k * PAST_REGRESSOR_COUNT + i] = state.past[k, i] if is_recent else np.nan


def predict_record(
    parameters: FeedbackParameters,
    state: FeedbackState,
    record: MutableFloats,
    age: float,
    details: MutableFloats,
) -> None:
    """Blend the regressions. `details` gets each one's prediction, and then each one's weight."""
    count, static_value = len(parameters.forgetting), record[STATIC_REGRESSOR]
    low, high = parameters.target_scale[2], parameters.target_scale[3]
    low, high = (
        static_value if static_value < low else low,
        static_value if static_value > high else high,
    )
    total_weight, total, total_size = 0.0, 0.0, 0.0
    for k in range(count):
        candidate = record[MECHANISM_REGRESSOR + parameters.on_static[k]]
        for i in range(parameters.starts[k], parameters.starts[k + 1]):
            candidate += record[parameters.columns[i]] * state.weights[i]
        if k > 0:  # the first regression is the static prediction itself
            candidate = clip_value(candidate, low, high) if age < np.inf else np.nan
        weight = 0.0 if np.isnan(candidate) else 1 / state.errors[0, k] ** BLEND_EXPONENT
        if weight > 0:
            total_weight += weight
            total += weight * candidate
            total_size += weight * state.errors[2, k]
        record[parameters.first_candidate + k] = candidate
        details[k], details[count + k] = candidate, weight
    total_weight = total_weight if total_weight > 0 else np.nan
    # The error's size grows towards the static model's as the last measurement ages.
    size = total_size / total_weight
    stale_size = max(parameters.static_error, MIN_STALE_FACTOR * size)
    record[ERROR_SIZE] = stale_size - (stale_size - size) / (1 + age / (10 * parameters.usual_age))
    record[CENTRE] = total / total_weight
    record[WIDTH_FACTOR] = np.exp(state.latest[LOG_WIDTH_FACTOR])
