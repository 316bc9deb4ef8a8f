"""The Kalman filter's algebra on one estimate. Matrices are flat, in row order."""

import numpy as np

from hybridml.kernels.online.arrays import (
    Floats,
    MutableFloats,
    add_scaled,
    clip_value,
    compute_dot,
    copy_values,
)
from hybridml.model.kalman.layout import (
    DUE,
    FIRST_SAMPLE,
    RUN_TIME,
    SAMPLE_OFFSET,
    SAMPLE_SIZE,
    SAMPLE_STATUS,
    SAMPLE_VALUE,
    FilterParameters,
    FilterState,
)

MAX_INFLATION = 10.0  # of the covariance, for one measurement that confirms an outlier


def is_finite_value(value: float) -> bool:
    return abs(value) < np.inf


def fill_values(target: MutableFloats, value: float, size: int) -> None:
    for i in range(size):
        target[i] = value


def average_items(values: Floats, stride: int, count: int) -> float:
    """The mean of `count` items that are `stride` apart."""
    total = 0.0
    for i in range(count):
        total += values[i * stride]
    return total / count


def add_noise(
    parameters: FilterParameters,
    absolute: Floats,
    relative: Floats,
    estimate: MutableFloats,
    factor: float,
) -> None:
    """Add factor · (absolute + relative · mean²) to the variance of each component."""
    n, covariance = parameters.size, estimate[parameters.first_covariance :]
    for i in range(n):
        square = average_items(estimate[i:], n, parameters.member_count) ** 2
        covariance[i * n + i] += (absolute[i] + relative[i] * square) * factor


def transform_covariance(state: FilterState, covariance: MutableFloats, n: int) -> None:
    """P becomes F P Fᵀ, where F is `state.jacobian`. Most items of F are zero."""
    fill_values(state.product, 0.0, n * n)
    for i in range(n):
        for j in range(n):
            if state.jacobian[i * n + j] != 0:
                factor = state.jacobian[i * n + j]
                add_scaled(state.product[i * n :], factor, covariance[j * n :], n)
    for i in range(n):
        for j in range(i + 1):
            item = compute_dot(state.product[i * n :], state.jacobian[j * n :], n)
            covariance[i * n + j], covariance[j * n + i] = item, item


def project_covariance(
    parameters: FilterParameters, estimate: Floats, target: int, cross: MutableFloats
) -> float:
    """Set `cross` to P hᵀ for the target's gradient h, and return h P hᵀ."""
    n = parameters.size
    slope = estimate[parameters.first_slope + target * n :]
    for i in range(n):
        cross[i] = compute_dot(estimate[parameters.first_covariance + i * n :], slope, n)
    return max(compute_dot(cross, slope, n), 0.0)


def compute_noise_variance(parameters: FilterParameters, target: int, value: float) -> float:
    constant = parameters.measurement_noise[0, target]
    return float(constant + parameters.measurement_noise[1, target] * value * value)


def apply_samples(
    parameters: FilterParameters, state: FilterState, row: Floats, estimate: MutableFloats
) -> None:
    """Update the row's estimate with those of its measurements that are due."""
    copy_values(state.prior_means, estimate, parameters.first_covariance)
    for target in range(parameters.target_count):
        sample = row[FIRST_SAMPLE + target * SAMPLE_SIZE :]
        value = sample[SAMPLE_VALUE] - sample[SAMPLE_OFFSET]
        is_due = sample[SAMPLE_STATUS] == DUE
        if is_due and apply_measurement(parameters, state, target, value, estimate):
            estimate[parameters.first_time + target] = row[RUN_TIME]


def predict_member(
    parameters: FilterParameters, state: FilterState, target: int, member: int, estimate: Floats
) -> float:
    """The member's value of a target, linearized in the updates since `state.prior_means`."""
    n = parameters.size
    value = estimate[parameters.first_output + member * parameters.output_count + target]
    for i in range(n):
        change = estimate[member * n + i] - state.prior_means[member * n + i]
        value += change * estimate[parameters.first_slope + target * n + i]
    return float(value)


def apply_measurement(
    parameters: FilterParameters,
    state: FilterState,
    target: int,
    value: float,
    estimate: MutableFloats,
) -> bool:
    """Update the estimate, and return whether the measurement was used.

    An outlier is set aside, unless the target's previous measurement was an outlier on the same
    side. The two then show that the covariance is too small, and it is inflated. The outlier sign
    becomes ±1 for a measurement that is set aside, ±2 for an outlier that is used, and else 0.
    """
    n, cross, signs = parameters.size, state.vectors[0], estimate[parameters.first_sign :]
    prediction = 0.0
    for member in range(parameters.member_count):
        prediction += predict_member(parameters, state, target, member, estimate)
    prediction /= parameters.member_count
    innovation = value - prediction
    if not is_finite_value(innovation):
        return False
    explained = project_covariance(parameters, estimate, target, cross)
    noise = compute_noise_variance(parameters, target, prediction)
    excess = (innovation / parameters.outlier_limits[target]) ** 2 / (explained + noise)
    is_valid = value >= parameters.valid_ranges[0, target]
    is_valid = is_valid and value <= parameters.valid_ranges[1, target]
    side = 1.0 if innovation > 0 else -1.0
    if not is_valid or (excess > 1 and side * signs[target] <= 0):
        signs[target] = side
        return False
    signs[target] = 2 * side if excess > 1 else 0.0

    inflation = clip_value(excess, 1.0, MAX_INFLATION)
    gain = inflation / (inflation * explained + noise)
    for member in range(parameters.member_count):
        mean = estimate[member * n :]
        factor = gain * (value - predict_member(parameters, state, target, member, estimate))
        for i in range(n):
            low, high = min(mean[i], parameters.limits[0, i]), max(mean[i], parameters.limits[1, i])
            mean[i] = clip_value(mean[i] + factor * cross[i], low, high)
    for i in range(n):
        line = estimate[parameters.first_covariance + i * n :]
        for j in range(n):
            line[j] = (line[j] - gain * cross[i] * cross[j]) * inflation
    return True
