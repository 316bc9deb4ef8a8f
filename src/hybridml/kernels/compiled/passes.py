"""The forward and the backward pass over a tape, for one member."""

from typing import Any

from hybridml.kernels.compiled import Floats, Kind
from hybridml.kernels.compiled.bases import (
    gaussians_backward,
    gaussians_forward,
    waves_backward,
    waves_forward,
)
from hybridml.kernels.compiled.functions import (
    activation_backward,
    activation_forward,
    add_product,
    add_scaled,
    clear_channels,
    maximum_backward,
    maximum_forward,
    shift_backward,
    shift_forward,
    softmax_backward,
    softmax_forward,
)
from hybridml.kernels.compiled.layers import dense_backward, dense_forward
from hybridml.kernels.compiled.normalization import (
    layer_norm_backward,
    layer_norm_forward,
    weight_norm_backward,
    weight_norm_forward,
)
from hybridml.kernels.compiled.recurrence import (
    carry_backward,
    carry_forward,
    scan_backward,
    scan_forward,
)
from hybridml.kernels.compiled.windows import add_means, max_backward, max_forward
from hybridml.kernels.jit import jit_entry_point


@jit_entry_point
def run_forward_pass(
    tape: Any, weights: Floats, values: Floats, scratch: Floats, rows: int
) -> None:
    """Fill `values` (channels, padded rows), whose first channels hold the input."""
    for op in tape:
        kind, op_weights = op.kind, weights[op.weights :]
        a, b, out = values[op.a : op.a_end], values[op.b : op.b_end], values[op.out : op.out_end]
        if kind == Kind.DENSE:
            dense_forward(a, op_weights, out, rows, op.setting, op.has_bias)
        elif kind == Kind.SUM:
            add_scaled(out, a, op.scale_a, rows, op.accumulates > 0)
            add_scaled(out, b, op.scale_b, rows, True)
        elif kind == Kind.PRODUCT:
            add_product(out, a, b, op.scale_a, rows, op.accumulates > 0)
        elif kind == Kind.SCAN:
            scan_forward(a, op_weights, out, rows, scratch)
        elif kind == Kind.CARRY:
            carry_forward(a, b, op_weights, out, rows)
        elif kind == Kind.MAXIMUM:
            maximum_forward(a, b, out, rows)
        elif kind == Kind.WAVES:
            waves_forward(a, op_weights, out, rows)
        elif kind == Kind.GAUSSIANS:
            gaussians_forward(a, op_weights, out, rows)
        elif kind == Kind.MAX:
            max_forward(a, out, rows, op.setting, scratch)
        elif kind == Kind.SOFTMAX:
            softmax_forward(a, out, rows)
        elif kind == Kind.ACTIVATION:
            activation_forward(a, out, rows, op.setting, op.scale_a)
        elif kind == Kind.MEAN:
            clear_channels(out, rows)
            add_means(a, out, rows, 0, op.setting, scratch)
        elif kind == Kind.SHIFT:
            shift_forward(a, op_weights, out, rows)
        elif kind == Kind.LAYER_NORM:
            layer_norm_forward(a, op_weights, out, rows)
        elif kind == Kind.WEIGHT_NORM:
            weight_norm_forward(op_weights, op.weight_count, op.setting)


@jit_entry_point
def run_backward_pass(
    tape: Any,
    weights: Floats,
    values: Floats,
    scratch: Floats,
    rows: int,
    grad_weights: Floats,
    grads: Floats,
) -> None:
    """Add to `grad_weights`, and fill `grads`, whose last channels hold the output's gradient."""
    for index in range(len(tape) - 1, -1, -1):
        op = tape[index]
        if op.is_constant:
            continue
        kind, op_weights, grad_op_weights = (
            op.kind,
            weights[op.weights :],
            grad_weights[op.weights :],
        )
        a, b, out = values[op.a : op.a_end], values[op.b : op.b_end], values[op.out : op.out_end]
        grad_a = grads[op.grad_a : op.grad_a + len(a)]
        grad_b = grads[op.grad_b : op.grad_b + len(b)]
        grad = grads[op.grad_out : op.grad_out + len(out)]
        if kind != Kind.DENSE and kind != Kind.SUM and kind != Kind.PRODUCT:
            clear_channels(grad_a[: len(a) * op.clears_a], rows)
            clear_channels(grad_b[: len(b) * op.clears_b], rows)
        if kind == Kind.DENSE:
            grad_x, options = (
                grad_a[op.constant_count :],
                (op.setting, op.has_bias, not op.clears_a),
            )
            dense_backward(a, op_weights, out, grad_x, grad_op_weights, grad, rows, *options)
        elif kind == Kind.SUM:
            add_scaled(grad_a, grad, op.scale_a, rows, not op.clears_a)
            add_scaled(grad_b, grad, op.scale_b, rows, not op.clears_b)
        elif kind == Kind.PRODUCT:
            add_product(grad_a, grad, b, op.scale_a, rows, not op.clears_a)
            add_product(grad_b, grad, a, op.scale_a, rows, not op.clears_b)
        elif kind == Kind.SCAN:
            scan_backward(op_weights, out, grad_a, grad_op_weights, grad, rows, scratch)
        elif kind == Kind.CARRY:
            carry_backward(b, op_weights, grad_a, grad_b, grad_op_weights, grad, rows)
        elif kind == Kind.MAXIMUM:
            maximum_backward(a, b, grad_a, grad_b, grad, rows)
        elif kind == Kind.WAVES:
            waves_backward(a, op_weights, grad_a, grad_op_weights, grad, rows)
        elif kind == Kind.GAUSSIANS:
            gaussians_backward(a, op_weights, out, grad_a, grad_op_weights, grad, rows)
        elif kind == Kind.MAX:
            max_backward(a, grad_a, grad, rows, op.setting, scratch)
        elif kind == Kind.SOFTMAX:
            softmax_backward(out, grad_a, grad, rows)
        elif kind == Kind.ACTIVATION:
            activation_backward(a, out, grad_a, grad, rows, op.setting, op.scale_a)
        elif kind == Kind.MEAN:
            add_means(grad, grad_a, rows, (1 - op.setting) % rows, op.setting, scratch)
        elif kind == Kind.SHIFT:
            shift_backward(grad_a, grad_op_weights, grad, rows)
        elif kind == Kind.LAYER_NORM:
            layer_norm_backward(a, op_weights, grad_a, grad_op_weights, grad, rows, scratch)
        elif kind == Kind.WEIGHT_NORM:
            weight_norm_backward(op_weights, grad_op_weights, op.weight_count, op.setting)
