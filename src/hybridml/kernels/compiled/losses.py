"""The terms of the training loss, each with its gradient with respect to the output."""

import numpy as np

from hybridml.kernels.compiled import MIN_CORRELATION_NORM, Floats, Integers, LossConfig
from hybridml.kernels.compiled.functions import add_scaled
from hybridml.kernels.compiled.vectors import LANES, broadcast, load, store, sum_lanes
from hybridml.kernels.jit import inner

MASK, TARGET, OUTPUT, FEATURE = range(4)  # the correlation loss's scratch lines


@inner
def compute_error_loss(
    output: Floats, y: Floats, rows: Integers, grad: Floats, loss_config: LossConfig, weight: float
) -> float:
    """`weight` times the summed loss of `output` against y[rows]. Sets `grad`."""
    loss = 0.0
    for i in range(len(rows)):
        error = np.float64(output[i] - y[rows[i]])
        if loss_config.squared:
            loss, grad[i] = loss + error * error, 2 * error * weight
        else:
            slope = min(max(error * (1 / loss_config.beta), -1.0), 1.0)
            loss, grad[i] = loss + slope * (error - slope * loss_config.beta / 2), slope * weight
    return loss * weight


@inner
def centre_line(source: Floats, channel: int, lines: Floats, line: int, count: int) -> np.floating:
    """Set lines[line] to the centred source[channel, :count], and return 1 / its norm."""
    sums = squares = broadcast(0.0)
    for row in range(0, count, LANES):
        sums += load(source, channel, row) * load(lines, MASK, row)
    mean = sum_lanes(sums) / np.float32(count)
    for row in range(0, count, LANES):
        centred = (load(source, channel, row) - mean) * load(lines, MASK, row)
        store(lines, line, row, centred)
        squares += centred * centred
    return np.float32(1) / max(np.sqrt(sum_lanes(squares)), np.float32(MIN_CORRELATION_NORM))


@inner
def add_correlation_loss(
    values: Floats,
    feature_count: int,
    y: Floats,
    rows: Integers,
    grad: Floats,
    weight: float,
    scratch: Floats,
) -> float:
    """DINN's `weight`·Σᵢ(r(xᵢ, y) − r(xᵢ, output))². Adds to `grad` (1, padded rows).

    `values` holds the `feature_count` inputs first and the output last.
    """
    count, length = len(rows), len(rows) + -len(rows) % LANES
    lines = scratch[: 4 * length].reshape(4, length)
    for i in range(length):
        lines[MASK, i], lines[TARGET, i] = i < count, y[np.uint32(rows[min(i, count - 1)])]
    target_scale = centre_line(lines, TARGET, lines, TARGET, count)
    output_scale = centre_line(values, len(values) - 1, lines, OUTPUT, count)
    loss = projection = 0.0
    for feature in range(feature_count):
        scale = centre_line(values, feature, lines, FEATURE, count)
        with_target = with_output = broadcast(0.0)
        for row in range(0, count, LANES):
            with_target += load(lines, FEATURE, row) * load(lines, TARGET, row)
            with_output += load(lines, FEATURE, row) * load(lines, OUTPUT, row)
        correlation = sum_lanes(with_output) * scale * output_scale
        gap = correlation - sum_lanes(with_target) * scale * target_scale
        slope = 2 * weight * gap * output_scale
        loss, projection = loss + gap * gap, projection + slope * correlation * output_scale
        add_scaled(grad, lines[FEATURE:], np.float32(slope * scale), count, True)
    if output_scale < np.float32(1) / np.float32(MIN_CORRELATION_NORM):  # the norm is not clamped
        add_scaled(grad, lines[OUTPUT:FEATURE], np.float32(-projection), count, True)
    return weight * loss
