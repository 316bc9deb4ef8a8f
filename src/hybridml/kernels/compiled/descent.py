"""Complete optimiser steps for one member, with the update rules of PyTorch's optimisers."""

import math
from typing import Any

import numpy as np

from hybridml.kernels.compiled import Floats, Integers, LossConfig
from hybridml.kernels.compiled.functions import clear_channels
from hybridml.kernels.compiled.losses import add_correlation_loss, compute_error_loss
from hybridml.kernels.compiled.passes import run_backward_pass, run_forward_pass
from hybridml.kernels.compiled.vectors import LANES, load, store
from hybridml.kernels.jit import inner, jit_entry_point


@inner
def gather_inputs(
    values: Floats,
    x: Floats,
    ranks: Integers,
    batch: Integers,
    start: int,
    count: int,
    window: int,
    tie_start: int,
    tie_starts: Integers,
) -> int:
    """Fill the input channels with the windows of batch[start : start + count].

    `tie_start` is the first index in `batch` with the previous row's rank. Returns its new value.
    `tie_starts` is a buffer for that index of each row.
    """
    padded_count, feature_count = count + -count % LANES, x.shape[1]
    for i in range(padded_count if window > 1 else 0):
        index = start + min(i, count - 1)
        if ranks[batch[index]] != ranks[batch[tie_start]]:
            tie_start = index
        tie_starts[i] = tie_start
    channels = values[(window - 1) * feature_count :]
    for feature in range(feature_count):
        for i in range(count):  # numba tests a signed index for wraparound
            channels[feature, i] = x[np.uint32(batch[np.uint64(start + i)]), feature]
        for i in range(count, padded_count):
            channels[feature, i] = channels[feature, count - 1]
    for lag in range(1, window):
        channels = values[(window - 1 - lag) * feature_count :]
        # Without a tie, a row's step is the previous row's next step.
        for feature in range(feature_count):
            for i in range(0, padded_count, LANES):
                store(channels, feature, i + 1, load(channels, feature_count + feature, i))
        for i in range(padded_count):
            if i == 0 or tie_starts[i] != tie_starts[i - 1] + 1:
                row = batch[max(tie_starts[i] - lag, 0)]
                for feature in range(feature_count):
                    channels[feature, i] = x[row, feature]
    return tie_start


@inner
def compute_norm(vector: Floats) -> float:
    squares = 0.0
    for i in range(len(vector)):
        squares += vector[i] * vector[i]
    return math.sqrt(squares)


@inner
def regularize_gradient(weights: Floats, gradient: Floats, loss_config: LossConfig) -> float:
    """Add the L2 penalty's gradient to `gradient`, clip its norm, and return the penalty."""
    size = compute_norm(weights) if loss_config.l2 else 0.0
    if size:
        for i in range(len(weights)):
            gradient[i] += np.float32(loss_config.l2 / size) * weights[i]
    if loss_config.clip < math.inf:
        factor = np.float32(min(loss_config.clip / compute_norm(gradient), 1.0))
        for i in range(len(weights)):
            gradient[i] *= factor
    return loss_config.l2 * size


@inner
def update_weights(state: Floats, rates: np.ndarray, adam: bool) -> None:
    """One step of AdamW, or of SGD with momentum. `rates` is lr, β₁, β₂, ε, decay and the step."""
    weights, gradient, first_moment, second_moment = state[0], state[1], state[2], state[3]
    lr, beta1, beta2, eps, decay, step = rates[0], rates[1], rates[2], rates[3], rates[4], rates[5]
    single = np.float32
    if not adam:
        for i in range(len(weights)):
            first_moment[i] = single(beta1) * first_moment[i] + (
                gradient[i] + single(decay) * weights[i]
            )
            weights[i] -= single(lr) * first_moment[i]
        return
    size, correction = single(lr / (1 - beta1**step)), single((1 - beta2**step) ** -0.5)
    for i in range(len(weights)):
        mean = first_moment[i] + single(1 - beta1) * (gradient[i] - first_moment[i])
        first_moment[i] = single(0) if abs(mean) < single(1e-30) else mean  # denormals are slow
        second_moment[i] = (
            single(beta2) * second_moment[i] + single(1 - beta2) * gradient[i] * gradient[i]
        )
        delta = size * mean / (np.sqrt(second_moment[i]) * correction + single(eps))
        weights[i] = single(1 - lr * decay) * weights[i] - delta


@jit_entry_point
def run_optimizer_steps(
    tape: Any,
    vectors: tuple[Floats, ...],
    positions: Integers,
    values: Floats,
    grads: Floats,
    scratch: Floats,
    state: Floats,
    tie_starts: Integers,
    x: Floats,
    y: Floats,
    ranks: Integers,
    window: int,
    tile_rows: int,
    rows: Integers,
    counts: Integers,
    loss_config: LossConfig,
    rates: np.ndarray,
    adam: bool,
) -> float:
    """Take one step for each of `counts`, and return the sum of their losses.

    `vectors` are all members' weights, gradient and two moments, and this member's are at
    `positions`, where −1 marks a weight that the tape derives. Step k trains on
    rows[k, :counts[k]] of x (rows, n) and y, `tile_rows` at a time, with rates[k]. A step that has
    no rates only computes the gradient.
    """
    for index in range(len(vectors) if len(rates) else 1):
        for i in range(len(positions)):
            state[index, i] = vectors[index][positions[i]] if positions[i] >= 0 else 0
    weights, gradient, loss_sum = state[0], state[1], 0.0
    for step in range(len(counts)):
        batch, tie_start = rows[step, : counts[step]], np.int64(0)
        error_weight = (1 - loss_config.correlation_weight) / len(batch)
        for i in range(len(gradient)):
            gradient[i] = 0
        for start in range(0, len(batch), tile_rows):
            tile = batch[start : start + tile_rows]
            tie_start = gather_inputs(
                values, x, ranks, batch, start, len(tile), window, tie_start, tie_starts
            )
            run_forward_pass(tape, weights, values, scratch, len(tile))
            clear_channels(grads[-1:], len(tile))
            loss_sum += compute_error_loss(
                values[-1], y, tile, grads[-1], loss_config, error_weight
            )
            if loss_config.correlation_weight:
                weight = loss_config.correlation_weight / len(batch)
                loss_sum += add_correlation_loss(
                    values, x.shape[1], y, tile, grads[-1:], weight, scratch
                )
            run_backward_pass(tape, weights, values, scratch, len(tile), gradient, grads)
        loss_sum += regularize_gradient(weights, gradient, loss_config)
        if step < len(rates):
            update_weights(state, rates[step], adam)
    for index in range(len(vectors)) if len(rates) else range(1, 2):
        for i in range(len(positions)):
            if positions[i] >= 0:
                vectors[index][positions[i]] = state[index, i]
    return loss_sum
