"""What the feedback tracks of its measurements: outliers, past values and running errors."""

import numpy as np

from hybridml.kernels.online.arrays import Floats, MutableFloats
from hybridml.kernels.online.regression import MIN_ERROR_SCALE

OUTLIER_THRESHOLD = 12.0  # in typical errors of a measurement's best forecast
MIN_TYPICAL_ERROR = 0.015  # of a forecast, relative to the target's spread
FORECAST_COUNT = 4
# The screen's memory. OUTLIER_INNOVATION is NaN unless the last measurement was an outlier.
LAST_MEASURED, PREVIOUS_MEASURED, LAST_RESIDUAL, MEAN_RESIDUAL, OUTLIER_INNOVATION = range(5)

PAST_VALUE_COUNT = 6
FAST_MEAN_RATE, SLOW_MEAN_RATE = 0.2, 0.04  # of the exponential means that follow the past values
PAST_REGRESSOR_COUNT = PAST_VALUE_COUNT + 2


def replace_outlier(
    value: float,
    static_value: float,
    is_consecutive: bool,
    static_error: float,
    memory: MutableFloats,
    errors: MutableFloats,
) -> float:
    """The measurement, or its forecast if it is an outlier.

    It is compared with the one of four simple forecasts that has the lowest recent error, or unless
    `is_consecutive`, with the static prediction and its mean residual. A second large innovation of
    the same sign is accepted as a step change. `errors` holds each forecast's, then their count.
    """
    best_forecast, error_scale = compute_forecast(3, static_value, memory), static_error
    if is_consecutive:
        rate = max(0.02, 1 / (errors[FORECAST_COUNT] + 2))
        errors[FORECAST_COUNT] += 1
        for k in range(FORECAST_COUNT):
            forecast = compute_forecast(k, static_value, memory)
            if not np.isnan(forecast):
                if errors[k] < error_scale or np.isnan(best_forecast):
                    best_forecast, error_scale = forecast, errors[k]
                error = min(abs(value - forecast), OUTLIER_THRESHOLD * errors[k])
                errors[k] = max(errors[k] + rate * (error - errors[k]), MIN_TYPICAL_ERROR)
    innovation = value - best_forecast
    exceeds_threshold = abs(innovation) > OUTLIER_THRESHOLD * error_scale
    ratio = innovation / memory[OUTLIER_INNOVATION]
    is_step_change = exceeds_threshold and ratio > 0.2 and ratio < 20
    is_outlier = exceeds_threshold and not is_step_change
    value = best_forecast if is_outlier else value
    residual = value - static_value
    if not np.isnan(residual):
        rate = 1.0 if is_step_change else 0.2
        memory[MEAN_RESIDUAL] += rate * (residual - memory[MEAN_RESIDUAL])
    has_trend = is_consecutive and not is_step_change
    memory[PREVIOUS_MEASURED] = memory[LAST_MEASURED] if has_trend else np.nan
    memory[LAST_MEASURED], memory[LAST_RESIDUAL] = value, residual
    memory[OUTLIER_INNOVATION] = innovation if is_outlier else np.nan
    return value


def compute_forecast(index: int, static_value: float, memory: Floats) -> float:
    """The last value, its linear trend, or the static prediction with the last or mean residual."""
    if index == 0:
        forecast = memory[LAST_MEASURED]
    elif index == 1:
        forecast = 2 * memory[LAST_MEASURED] - memory[PREVIOUS_MEASURED]
    else:
        forecast = static_value + memory[LAST_RESIDUAL if index == 2 else MEAN_RESIDUAL]
    return float(forecast)


def append_past_value(past: MutableFloats, value: float) -> None:
    """`past` holds the latest values, newest first, and then the two exponential means."""
    for i in range(PAST_VALUE_COUNT - 1):
        k = PAST_VALUE_COUNT - 1 - i
        past[k] = value if np.isnan(past[k - 1]) else past[k - 1]
    past[0] = value
    for k in range(PAST_VALUE_COUNT, PAST_REGRESSOR_COUNT):
        rate = FAST_MEAN_RATE if k == PAST_VALUE_COUNT else SLOW_MEAN_RATE
        past[k] = value if np.isnan(past[k]) else past[k] + rate * (value - past[k])


def update_mean_error(mean: float, count: float, error: float, rate: float) -> float:
    """A running mean of |error|. Until `count` suffices for `rate`, it spans the latest quarter."""
    mean += max(rate, 4 / (count + 8)) * (min(abs(error), 20 * mean) - mean)
    return max(mean, MIN_ERROR_SCALE)
