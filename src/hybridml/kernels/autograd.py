"""Runs one operation's kernels under autograd, for a network that is not recorded as a whole."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridml.kernels.dispatch import CompilationError, run_kernel, supports_kernels
from hybridml.kernels.symbols import record_tape
from hybridml.kernels.tape import Tape

Implementation = Callable[..., Any]


def apply_operation(
    recordable: Implementation, portable: Implementation, settings: tuple[Any, ...], *inputs: Tensor
) -> Tensor:
    """Compute `portable(*inputs, *settings)`, with the kernels of `recordable` where possible.

    `inputs` is x (members, channels, rows), and optionally a weight (members, ...).
    """
    if supports_kernels(inputs[0]):
        with suppress(CompilationError):
            return _CompiledOperation.apply(recordable, portable, settings, *inputs)
    return portable(*inputs, *settings)


class _CompiledOperation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        recordable: Implementation,
        portable: Implementation,
        settings: tuple[Any, ...],
        *inputs: Tensor,
    ) -> Tensor:
        x, (members, channels, rows) = inputs[0].numpy(), inputs[0].shape
        if not rows:
            raise ValueError("a compiled operation needs at least one row")
        shapes = tuple(weight.shape for weight in inputs[1:])
        tape, operations = _record_operation(recordable, channels, shapes, settings)
        weights = inputs[1].flatten(1).contiguous() if inputs[1:] else torch.empty(members, 0)
        workspaces = tape.create_workspaces(members, rows)
        for member_weights, member_x, (values, _, scratch, _) in zip(
            weights.numpy(), x, workspaces, strict=True
        ):
            values[:channels, :rows] = member_x
            run_kernel(
                "passes", "run_forward_pass", operations, member_weights, values, scratch, rows
            )
        ctx.save_for_backward(*inputs)
        ctx.portable, ctx.settings, ctx.operations = portable, settings, operations
        ctx.weights, ctx.workspaces = weights.numpy(), workspaces
        output_start = tape.boundaries[-2]
        return torch.from_numpy(
            np.stack([workspace.values[output_start:, :rows] for workspace in workspaces])
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # The kernels cannot serve create_graph=True.
        if not torch.is_grad_enabled():
            with suppress(CompilationError):
                return None, None, None, *_run_backward_kernel(ctx, grad)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # The views separate the inputs in the graph, as one may depend on the other.
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]
            output = ctx.portable(*inputs, *ctx.settings)
        leaves = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = iter(torch.autograd.grad(output, leaves, grad, create_graph=create_graph))
        return tuple(next(gradients) if required else None for required in ctx.needs_input_grad)


def _run_backward_kernel(ctx: Any, grad: Tensor) -> list[Tensor]:
    x, *weight = ctx.saved_tensors
    (_, channels, rows), grad_weights = x.shape, np.zeros_like(ctx.weights)
    for member, (values, grads, scratch, _) in enumerate(ctx.workspaces):
        grads[-grad.shape[1] :, :rows] = grad[member].numpy()
        forward_arguments = ctx.operations, ctx.weights[member], values, scratch, rows
        run_kernel("passes", "run_backward_pass", *forward_arguments, grad_weights[member], grads)
    grad_x = np.stack([workspace.grads[:channels, :rows] for workspace in ctx.workspaces])
    return [torch.from_numpy(grad_x), *(torch.from_numpy(grad_weights).view_as(w) for w in weight)]


@lru_cache(maxsize=256)
def _record_operation(
    recordable: Implementation,
    channels: int,
    shapes: tuple[torch.Size, ...],
    settings: tuple[Any, ...],
) -> tuple[Tape, np.ndarray]:
    tape = record_tape(recordable, channels, *map(torch.empty, shapes), *settings)
    return tape, tape.to_array()
