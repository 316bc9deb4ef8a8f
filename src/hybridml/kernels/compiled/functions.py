"""Vector functions that do not call libm, and the row-wise operations.

A `_backward` function adds to the gradients of its inputs, unless its docstring says otherwise.
"""

import math

from hybridml.kernels.compiled import Activation, Floats
from hybridml.kernels.compiled.vectors import (
    LANES,
    Vector,
    absolute,
    broadcast,
    load,
    shift_to_exponent,
    store,
    sum_lanes,
    where_greater,
)
from hybridml.kernels.jit import inner

ROUNDING_OFFSET = 1.5 * 2**23  # a float32 this large has no fraction, so adding it rounds
TWO_PI = 2 * math.pi
LOG2_E = math.log2(math.e)


@inner
def exp2(t: Vector) -> Vector:
    """2ᵗ to 7 digits by a minimax polynomial, with t clamped to [−40, 100]."""
    t = where_greater(t, 100.0, 100.0, t)
    t = where_greater(-40.0, t, -40.0, t)
    rounded = t + (ROUNDING_OFFSET + 127)
    r = t - (rounded - (ROUNDING_OFFSET + 127))
    square = r * r
    high = (0.240222421 + r * 0.0555073375) + square * (0.00967151297 + r * 0.00132647274)
    return ((1.0 + r * 0.693146978) + square * high) * shift_to_exponent(rounded)


@inner
def tanh(x: Vector) -> Vector:
    """tanh(x) to 4e-7 by a minimax rational function, with x clamped to [−8, 8]."""
    x = where_greater(x, 8.0, 8.0, x)
    x = where_greater(-8.0, x, -8.0, x)
    q = x * x
    numerator = 0.134437403 + q * (3.57069499e-3 + q * (2.18796506e-5 + q * 1.52091059e-8))
    denominator = 0.467770682 + q * (2.6161015e-2 + q * (3.4098096e-4 + q * 8.51384851e-7))
    return (x + x * q * numerator) / (1.0 + q * denominator)


@inner
def sigmoid(x: Vector) -> Vector:
    return 0.5 + 0.5 * tanh(x * 0.5)


@inner
def compute_sine(turns: Vector) -> Vector:
    """sin(2π · turns), to 2e-7."""
    t = turns - ((turns + ROUNDING_OFFSET) - ROUNDING_OFFSET)
    t = where_greater(t, 0.25, 0.5 - t, t)
    r = where_greater(-0.25, t, -0.5 - t, t) * TWO_PI
    square = r * r
    high = 1 / 5040 - square * (1 / 362880 - square * (1 / 39916800))
    return r - r * square * (1 / 6 - square * (1 / 120 - square * high))


@inner
def flush_to_zero(x: Vector) -> Vector:
    """Zero where |x| < 1e-20, since denormal gradients slow down every later product."""
    return where_greater(1e-20, absolute(x), 0.0, x)


@inner
def apply_activation(z: Vector, activation: int) -> Vector:
    if activation == Activation.IDENTITY:
        return z
    if activation == Activation.RELU:
        return where_greater(0.0, z, 0.0, z)
    if activation == Activation.TANH:
        return tanh(z)
    return sigmoid(z)


@inner
def backpropagate_activation(grad: Vector, output: Vector, activation: int) -> Vector:
    """The gradient of an activation's input, from its `output` and that output's `grad`."""
    if activation == Activation.IDENTITY:
        return grad
    if activation == Activation.RELU:
        return where_greater(output, 0.0, grad, 0.0)
    return flush_to_zero(
        grad * ((broadcast(1.0) if activation == Activation.TANH else output) - output * output)
    )


@inner
def accumulate(matrix: Floats, channel: int, row: int, vector: Vector) -> None:
    store(matrix, channel, row, load(matrix, channel, row) + vector)


@inner
def clear_channels(target: Floats, rows: int) -> None:
    for channel in range(len(target)):
        for row in range(0, rows, LANES):
            store(target, channel, row, broadcast(0.0))


@inner
def add_scaled(target: Floats, source: Floats, scale: float, rows: int, accumulates: bool) -> None:
    """target = scale·source, or += if `accumulates`. One channel is broadcast, or summed into."""
    for channel in range(max(len(target), len(source)) if len(target) and len(source) else 0):
        i, j = min(channel, len(target) - 1), min(channel, len(source) - 1)
        for row in range(0, rows, LANES):
            previous = load(target, i, row) if accumulates or i < channel else broadcast(0.0)
            store(target, i, row, previous + load(source, j, row) * scale)


@inner
def add_product(
    target: Floats, a: Floats, b: Floats, scale: float, rows: int, accumulates: bool
) -> None:
    """target = scale·a·b, or += if `accumulates`. One channel is broadcast, or summed into."""
    for channel in range(max(len(target), len(a), len(b))):
        i, j, k = min(channel, len(target) - 1), min(channel, len(a) - 1), min(channel, len(b) - 1)
        for row in range(0, rows, LANES):
            previous = load(target, i, row) if accumulates or i < channel else broadcast(0.0)
            store(target, i, row, previous + load(a, j, row) * scale * load(b, k, row))


@inner
def shift_forward(x: Floats, offsets: Floats, out: Floats, rows: int) -> None:
    for channel in range(len(x)):
        offset = offsets[channel]
        for row in range(0, rows, LANES):
            store(out, channel, row, load(x, channel, row) + offset)


@inner
def shift_backward(grad_x: Floats, grad_offsets: Floats, grad: Floats, rows: int) -> None:
    for channel in range(len(grad)):
        grad_offset = broadcast(0.0)
        for row in range(0, rows, LANES):
            grad_offset += load(grad, channel, row)
            accumulate(grad_x, channel, row, load(grad, channel, row))
        grad_offsets[channel] += sum_lanes(grad_offset)


@inner
def maximum_forward(a: Floats, b: Floats, out: Floats, rows: int) -> None:
    for channel in range(len(out)):
        for row in range(0, rows, LANES):
            first, second = load(a, channel, row), load(b, channel, row)
            store(out, channel, row, where_greater(second, first, second, first))


@inner
def maximum_backward(
    a: Floats, b: Floats, grad_a: Floats, grad_b: Floats, grad: Floats, rows: int
) -> None:
    for channel in range(len(grad)):
        for row in range(0, rows, LANES):
            upstream = load(grad, channel, row)
            to_b = where_greater(load(b, channel, row), load(a, channel, row), upstream, 0.0)
            accumulate(grad_a, channel, row, upstream - to_b)
            accumulate(grad_b, channel, row, to_b)


@inner
def activation_forward(x: Floats, out: Floats, rows: int, activation: int, slope: float) -> None:
    """`slope` is that of a leaky ReLU below zero."""
    for channel in range(len(x)):
        for row in range(0, rows, LANES):
            z = load(x, channel, row)
            if activation == Activation.SILU:
                result = sigmoid(z) * z
            elif activation == Activation.ELU:
                result = where_greater(z, 0.0, z, exp2(z * LOG2_E) - 1.0)
            elif activation == Activation.LEAKY_RELU:
                result = where_greater(z, 0.0, z, z * slope)
            else:
                result = apply_activation(z, activation)
            store(out, channel, row, result)


@inner
def activation_backward(
    x: Floats, out: Floats, grad_x: Floats, grad: Floats, rows: int, activation: int, slope: float
) -> None:
    for channel in range(len(x)):
        for row in range(0, rows, LANES):
            output, upstream = load(out, channel, row), load(grad, channel, row)
            if activation == Activation.SILU:
                z = load(x, channel, row)
                gate = sigmoid(z)
                delta = flush_to_zero(upstream * (gate + z * (gate - gate * gate)))
            elif activation == Activation.ELU:
                delta = upstream * where_greater(output, 0.0, 1.0, output + 1.0)
            elif activation == Activation.LEAKY_RELU:
                delta = upstream * where_greater(load(x, channel, row), 0.0, 1.0, slope)
            else:
                delta = backpropagate_activation(upstream, output, activation)
            accumulate(grad_x, channel, row, delta)


@inner
def softmax_forward(x: Floats, out: Floats, rows: int) -> None:
    for row in range(0, rows, LANES):
        maximum, denominator = load(x, 0, row), broadcast(0.0)
        for channel in range(len(x)):
            maximum = where_greater(load(x, channel, row), maximum, load(x, channel, row), maximum)
        for channel in range(len(x)):
            store(out, channel, row, exp2((load(x, channel, row) - maximum) * LOG2_E))
            denominator += load(out, channel, row)
        for channel in range(len(x)):
            store(out, channel, row, load(out, channel, row) * (1.0 / denominator))


@inner
def softmax_backward(out: Floats, grad_x: Floats, grad: Floats, rows: int) -> None:
    for row in range(0, rows, LANES):
        mean = broadcast(0.0)
        for channel in range(len(out)):
            mean += load(out, channel, row) * load(grad, channel, row)
        for channel in range(len(out)):
            delta = load(out, channel, row) * (load(grad, channel, row) - mean)
            accumulate(grad_x, channel, row, flush_to_zero(delta))
