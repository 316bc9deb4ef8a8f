"""Huber-weighted recursive least squares, with drifting weights or forgetting.

A covariance is relative to the noise. It is a flat matrix of `size + DEFERRED_COUNT` rows:
a square matrix, and then vectors whose outer products are still to be subtracted from it. They are
subtracted together once in `RIDGE_INTERVAL` updates, which saves most passes over the matrix.
"""

import numpy as np

from hybridml.kernels.online.arrays import (
    Floats,
    MutableFloats,
    add_rows,
    add_scaled,
    compute_dot,
    copy_values,
)

HUBER_THRESHOLD = 1.5  # in typical errors; beyond it the loss is linear
MIN_ERROR_SCALE = 1e-9  # relative to the target's spread; prevents division by zero
RIDGE_INTERVAL = 4  # in updates; `apply_deferred_updates` is unrolled for it
DEFERRED_COUNT = RIDGE_INTERVAL + 1  # the first vector is that of the prior
TYPICAL_ERROR, UPDATE_COUNT = range(2)  # of a regression's `noise`


def update_regression(
    weights: MutableFloats,
    covariance: MutableFloats,
    noise: MutableFloats,
    regressors: MutableFloats,
    target: float,
    size: int,
) -> bool:
    """Learn from one measurement, unless it or a regressor is NaN.

    Returns whether `apply_deferred_updates` is due. `regressors` has `DEFERRED_COUNT` spare items.
    """
    error = target - compute_dot(regressors, weights, size)
    if np.isnan(error):
        return False
    row_count = size + 1 + int(noise[UPDATE_COUNT]) % RIDGE_INTERVAL
    for k in range(size, row_count):
        regressors[k] = -compute_dot(covariance[k * size :], regressors, size)
    gain = covariance[row_count * size :]  # it is zero so far
    add_rows(gain, regressors, covariance, row_count, size)
    leverage = compute_dot(gain, regressors, size)
    innovation, typical_error = abs(error) / np.sqrt(1 + leverage), noise[TYPICAL_ERROR]
    variance = max(1.0, innovation / (HUBER_THRESHOLD * typical_error))
    apply_gain(weights, gain, error, variance + leverage, size)

    noise[UPDATE_COUNT] += 1
    rate = max(0.02, 1 / (noise[UPDATE_COUNT] + 1))
    typical_error += rate * (min(innovation, 4 * typical_error) - typical_error)
    noise[TYPICAL_ERROR] = max(typical_error, MIN_ERROR_SCALE)
    return int(noise[UPDATE_COUNT]) % RIDGE_INTERVAL == 0


def apply_deferred_updates(covariance: MutableFloats, factor: float, size: int) -> None:
    """Subtract the five outer products in one pass, and multiply the matrix by `factor`.

    Both halves get the same operations in the same order, and so stay exactly symmetric.
    """
    a = covariance[size * size :]
    b, c, d, e = a[size:], a[2 * size :], a[3 * size :], a[4 * size :]
    for i in range(size):
        row, ai, bi, ci, di, ei = covariance[i * size :], a[i], b[i], c[i], d[i], e[i]
        for j in range(size):
            row[j] = (row[j] - ai * a[j] - bi * b[j] - ci * c[j] - di * d[j] - ei * e[j]) * factor
    for i in range(DEFERRED_COUNT * size):
        a[i] = 0.0


def restore_prior(
    weights: MutableFloats,
    covariance: MutableFloats,
    noise: Floats,
    prior: Floats,
    retention: float,
    size: int,
) -> None:
    """Re-apply the prior to one weight, after the information was multiplied by `retention`.

    Forgetting alone would erase the prior, and cause covariance wind-up in steady state.
    """
    gain = covariance[size * size :]
    index = int(noise[UPDATE_COUNT] / RIDGE_INTERVAL) % size
    copy_values(gain, covariance[index * size :], size)
    variance = prior[index] / (size * (1 - retention)) + gain[index]
    apply_gain(weights, gain, -weights[index], variance, size)


def apply_gain(
    weights: MutableFloats, gain: MutableFloats, error: float, variance: float, size: int
) -> None:
    """A Kalman update, where `variance` is that of `error`.

    `gain` is the covariance times the regressors, and becomes a deferred vector.
    """
    add_scaled(weights, error / variance, gain, size)
    scale = 1 / np.sqrt(variance)
    for i in range(size):
        gain[i] *= scale
