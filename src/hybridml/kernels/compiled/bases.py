"""Basis functions with trainable parameters: sine waves and Gaussians."""

import numpy as np

from hybridml.kernels.compiled import Floats
from hybridml.kernels.compiled.functions import (
    LOG2_E,
    TWO_PI,
    accumulate,
    compute_sine,
    exp2,
    flush_to_zero,
)
from hybridml.kernels.compiled.layers import split_weights
from hybridml.kernels.compiled.vectors import LANES, broadcast, load, store, sum_lanes
from hybridml.kernels.jit import inner


@inner
def waves_forward(x: Floats, weights: Floats, out: Floats, rows: int) -> None:
    """sin(2π(f·x + φ)). `weights` holds every f, and then every φ."""
    for wave in range(len(out)):
        channel, frequency, phase = (
            wave * len(x) // len(out),
            weights[wave],
            weights[len(out) + wave],
        )
        for row in range(0, rows, LANES):
            store(out, wave, row, compute_sine(load(x, channel, row) * frequency + phase))


@inner
def waves_backward(
    x: Floats, weights: Floats, grad_x: Floats, grad_weights: Floats, grad: Floats, rows: int
) -> None:
    waves = len(grad)
    for wave in range(waves):
        channel, frequency, phase = wave * len(x) // waves, weights[wave], weights[waves + wave]
        grad_frequency = grad_phase = broadcast(0.0)
        for row in range(0, rows, LANES):
            z = load(x, channel, row)
            delta = load(grad, wave, row) * TWO_PI * compute_sine(z * frequency + phase + 0.25)
            grad_frequency, grad_phase = grad_frequency + delta * z, grad_phase + delta
            accumulate(grad_x, channel, row, delta * frequency)
        grad_weights[wave] += sum_lanes(grad_frequency)
        grad_weights[waves + wave] += sum_lanes(grad_phase)


@inner
def gaussians_forward(x: Floats, weights: Floats, out: Floats, rows: int) -> None:
    """exp(−‖x − c‖² / 2s²). `weights` holds every centre c, and then every log s."""
    centres, log_widths = split_weights(weights, len(out), len(x))
    for unit in range(len(out)):
        factor = np.float32(-0.5 * LOG2_E) * np.exp(np.float32(-2) * log_widths[unit])
        for row in range(0, rows, LANES):
            squares = broadcast(0.0)
            for channel in range(len(x)):
                offset = load(x, channel, row) - centres[unit, channel]
                squares += offset * offset
            store(out, unit, row, exp2(squares * factor))


@inner
def gaussians_backward(
    x: Floats,
    weights: Floats,
    out: Floats,
    grad_x: Floats,
    grad_weights: Floats,
    grad: Floats,
    rows: int,
) -> None:
    centres, log_widths = split_weights(weights, len(out), len(x))
    grad_centres, grad_log_widths = split_weights(grad_weights, len(out), len(x))
    for unit in range(len(out)):
        precision, grad_log_width = np.exp(np.float32(-2) * log_widths[unit]), broadcast(0.0)
        for channel in range(len(x)):
            grad_centre = broadcast(0.0)
            for row in range(0, rows, LANES):
                offset = load(x, channel, row) - centres[unit, channel]
                delta = flush_to_zero(load(grad, unit, row) * load(out, unit, row)) * precision
                grad_centre += delta * offset
                grad_log_width += delta * offset * offset
                accumulate(grad_x, channel, row, 0.0 - delta * offset)
            grad_centres[unit, channel] += sum_lanes(grad_centre)
        grad_log_widths[unit] += sum_lanes(grad_log_width)
