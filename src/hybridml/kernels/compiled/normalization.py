"""Layer normalisation and weight normalisation."""

import numpy as np

from hybridml.kernels.compiled import LAYER_NORM_EPSILON, Floats
from hybridml.kernels.compiled.functions import accumulate
from hybridml.kernels.compiled.vectors import LANES, Vector, broadcast, load, sqrt, store, sum_lanes
from hybridml.kernels.jit import inner


@inner
def compute_moments(x: Floats, row: int) -> tuple[Vector, Vector]:
    """The mean over the channels, and the reciprocal of their standard deviation."""
    mean = squares = broadcast(0.0)
    for channel in range(len(x)):
        mean += load(x, channel, row)
    mean *= 1 / len(x)
    for channel in range(len(x)):
        centred = load(x, channel, row) - mean
        squares += centred * centred
    return mean, 1.0 / sqrt(squares * (1 / len(x)) + LAYER_NORM_EPSILON)


@inner
def layer_norm_forward(x: Floats, weights: Floats, out: Floats, rows: int) -> None:
    """`weights` holds the gain of each channel, and then the bias of each channel."""
    for row in range(0, rows, LANES):
        mean, scale = compute_moments(x, row)
        for channel in range(len(x)):
            normalized = (load(x, channel, row) - mean) * scale
            store(out, channel, row, normalized * weights[channel] + weights[len(x) + channel])


@inner
def layer_norm_backward(
    x: Floats,
    weights: Floats,
    grad_x: Floats,
    grad_weights: Floats,
    grad: Floats,
    rows: int,
    scratch: Floats,
) -> None:
    width = len(x)
    sums = scratch[: 2 * width * LANES].reshape(2 * width, LANES)  # laid out like `weights`
    for index in range(len(sums)):
        store(sums, index, 0, broadcast(0.0))
    for row in range(0, rows, LANES):
        mean, scale = compute_moments(x, row)
        grad_sum = projection = broadcast(0.0)
        for channel in range(width):
            upstream = load(grad, channel, row)
            grad_gain = upstream * ((load(x, channel, row) - mean) * scale)
            accumulate(sums, channel, 0, grad_gain)
            accumulate(sums, width + channel, 0, upstream)
            grad_sum += upstream * weights[channel]
            projection += grad_gain * weights[channel]
        offset, slope = grad_sum * (1 / width), projection * scale * (1 / width)
        for channel in range(width):
            fitted = offset + slope * (load(x, channel, row) - mean)
            delta = (load(grad, channel, row) * weights[channel] - fitted) * scale
            accumulate(grad_x, channel, row, delta)
    for index in range(len(sums)):
        grad_weights[index] += sum_lanes(load(sums, index, 0))


@inner
def compute_dot_product(a: Floats, b: Floats, count: int) -> np.float32:
    result = np.float32(0)
    for i in range(count):
        result += a[i] * b[i]
    return result


@inner
def weight_norm_forward(weights: Floats, size: int, fan_in: int) -> None:
    """`weights` holds the direction (`size` values), the lengths, and the weight to fill."""
    fan_out = size // fan_in
    for unit in range(fan_out):
        direction, weight = weights[unit * fan_in :], weights[size + fan_out + unit * fan_in :]
        scale = weights[size + unit] / np.sqrt(compute_dot_product(direction, direction, fan_in))
        for i in range(fan_in):
            weight[i] = scale * direction[i]


@inner
def weight_norm_backward(weights: Floats, grad_weights: Floats, size: int, fan_in: int) -> None:
    """Also zeroes the filled weight and its gradient, which the optimiser must not see."""
    fan_out = size // fan_in
    for unit in range(fan_out):
        start = size + fan_out + unit * fan_in
        direction, grad_direction = weights[unit * fan_in :], grad_weights[unit * fan_in :]
        weight, grad = weights[start:], grad_weights[start:]
        norm = np.sqrt(compute_dot_product(direction, direction, fan_in))
        grad_length = compute_dot_product(grad, direction, fan_in) / norm
        grad_weights[size + unit] += grad_length
        scale, projection = weights[size + unit] / norm, grad_length / norm
        for i in range(fan_in):
            grad_direction[i] += scale * (grad[i] - projection * direction[i])
            weight[i] = grad[i] = 0
