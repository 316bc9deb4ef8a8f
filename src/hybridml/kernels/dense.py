"""A chain of dense layers for all members at once, with its weights packed in one tensor."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hybridml.kernels.autograd import apply_operation
from hybridml.kernels.compiled import Activation, Kind
from hybridml.kernels.symbols import Symbol

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda z: z,
    "sigmoid": torch.sigmoid_,
    "relu": torch.relu_,
    "tanh": torch.tanh_,
}


class Layer(NamedTuple):
    fan_in: int
    fan_out: int
    activation: str


def unpack_weights(packed: Tensor, layers: tuple[Layer, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Views of each layer's weight (members, fan_out, fan_in) and bias (members, fan_out, 1)."""
    start = 0
    for fan_in, fan_out, _ in layers:
        split = start + fan_in * fan_out
        weight = packed[:, start:split].unflatten(1, (fan_out, fan_in))
        start = split + fan_out
        yield weight, packed[:, split:start, None]


def apply_dense_layers(x: Tensor, packed: Tensor, layers: tuple[Layer, ...]) -> Tensor:
    """(members, first fan_in, rows) → (members, last fan_out, rows)."""
    if isinstance(x, Symbol):
        size = sum((fan_in + 1) * fan_out for fan_in, fan_out, _ in layers)
        if (x.channels, size) != (layers[0].fan_in, packed.shape[1]):  # kernels check no bounds
            raise ValueError(f"{x.channels} channels do not fit the layers {layers}")
        start = x.tape.register_weights(packed)
        for fan_in, fan_out, activation in layers:
            code = Activation[activation.upper()]
            x = x.record(Kind.DENSE, channels=fan_out, setting=code, weights=start)
            start += (fan_in + 1) * fan_out
        return x
    if packed.requires_grad and torch.is_grad_enabled():
        return apply_operation(
            apply_dense_layers, apply_dense_layers_portable, (layers,), x, packed
        )
    return apply_dense_layers_portable(x, packed, layers)


def apply_dense_layers_portable(x: Tensor, packed: Tensor, layers: tuple[Layer, ...]) -> Tensor:
    for layer, (weight, bias) in zip(layers, unpack_weights(packed, layers), strict=True):
        x = ACTIVATIONS[layer.activation](torch.baddbmm(bias, weight, x))
    return x
