"""Operations of the baseline networks, for tensors and for symbols.

A sequence is (members, steps, channels, rows). Its steps may also be the nodes of a graph.
"""

from typing import Any

import torch
from torch import Tensor

from hybridml.kernels.compiled import LAYER_NORM_EPSILON, Activation, Kind
from hybridml.kernels.dense import ACTIVATIONS
from hybridml.kernels.symbols import Symbol, SymbolicValue, SymbolSequence
from hybridml.kernels.tape import Operation

# Up to this many queries or keys, a broadcast product is faster than a matrix product per row.
MAX_BROADCAST_STEPS = 8


def create_zeros(x: Tensor, channels: int) -> Any:
    """Zeros (members, channels, rows), for x (members, n, rows)."""
    if isinstance(x, Symbol):
        return Symbol.allocate(x.tape, channels)
    return x.new_zeros(x.shape[0], channels, x.shape[2])


def broadcast_parameter(parameter: Tensor, x: Tensor) -> Any:
    """A parameter (members, steps, channels, 1) as a sequence that combines with the rows of x."""
    if isinstance(x, SymbolicValue):
        zeros = Symbol.allocate(x.tape, parameter.shape[2])
        return SymbolSequence([zeros] * parameter.shape[1]).add_parameter(parameter)
    return parameter


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """activation(weight·x + bias), for x (members, fan_in, rows) or for each step of a sequence.

    `weight` is (members, fan_out, fan_in), and `bias` (members, fan_out, 1).
    """
    if isinstance(x, SymbolicValue):
        _check_channels(x, weight.shape[-1])
        offset = x.tape.register_weights(*([weight] if bias is None else [weight, bias]))
        fields = {"setting": Activation[activation.upper()], "has_bias": bias is not None}
        return x.record(Kind.DENSE, channels=weight.shape[1], weights=offset, **fields)
    if x.ndim == 4:
        weight, bias = weight[:, None], None if bias is None else bias[:, None]
    return ACTIVATIONS[activation](weight @ x if bias is None else (weight @ x).add_(bias))


def apply_linear_per_step(x: Tensor, weight: Tensor) -> Tensor:
    """weight[:, t]·x[:, t] for each step t, with `weight` (members, steps, fan_out, fan_in)."""
    if isinstance(x, SymbolSequence):
        if (x.size(1), x.channels) != weight.shape[1::2]:
            raise ValueError(f"a weight of shape {weight.shape} does not fit the sequence")
        return x.record_per_step(Kind.DENSE, weight, channels=weight.shape[2], has_bias=0)
    return weight @ x


def normalize_weight(direction: Tensor, length: Tensor, x: Tensor) -> Tensor:
    """The weight for a layer on x: each row of `direction`, rescaled to the norm `length`."""
    if not isinstance(x, SymbolicValue):
        return direction * (length / direction.square().sum(2, keepdim=True).sqrt())
    weight = torch.zeros_like(direction)  # no parameter: the kernel fills it on each pass
    offset, (fan_out, fan_in) = x.tape.register_weights(direction, length, weight), weight.shape[1:]
    x.tape.operations.append(
        Operation(Kind.WEIGHT_NORM, setting=fan_in, weights=offset, weight_count=fan_out * fan_in)
    )
    return weight


def apply_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Normalise each step's channels, then apply `weight` and `bias`, (members, channels, 1)."""
    if isinstance(x, SymbolicValue):
        _check_channels(x, weight.shape[1])
        return x.record(Kind.LAYER_NORM, weights=x.tape.register_weights(weight, bias))
    centred = x - x.mean(2, keepdim=True)
    scale = (centred.square().mean(2, keepdim=True) + LAYER_NORM_EPSILON).rsqrt()
    return torch.addcmul(bias[:, None], weight[:, None], centred * scale)


def stack_causal_taps(x: Tensor, tap_count: int) -> Any:
    """Give step t the channels of steps t − tap_count + 1 to t, with zeros before step 0."""
    padded: Any
    if isinstance(x, SymbolSequence):
        padded = SymbolSequence([Symbol.allocate(x.tape, x.channels)] * (tap_count - 1) + x.steps)
    else:
        padded = torch.nn.functional.pad(x, (0, 0, 0, 0, tap_count - 1, 0))
    return torch.cat([padded[:, tap : tap + x.size(1)] for tap in range(tap_count)], 2)


def compute_attention_scores(queries: Tensor, keys: Tensor) -> Any:
    """q·k/√channels for each pair of steps: (members, query steps, key steps, rows)."""
    scale = queries.size(2) ** -0.5
    if isinstance(queries, SymbolSequence):
        scores = [Symbol.allocate(queries.tape, keys.size(1)) for _ in queries.steps]
        for query, query_scores in zip(queries.steps, scores, strict=True):
            for key, score in zip(keys.steps, query_scores.chunk(keys.size(1), 1), strict=True):
                score.assign(Kind.PRODUCT, query, key, scale_a=scale)
        return SymbolSequence(scores)
    if min(queries.size(1), keys.size(1)) <= MAX_BROADCAST_STEPS:
        return (scale * queries[:, :, None] * keys[:, None]).sum(3)
    return _multiply_per_row(scale * queries, keys.transpose(1, 2))


def compute_weighted_sums(weights: Tensor, values: Tensor) -> Any:
    """Σₛ weights[:, t, s]·values[:, s] for each step t: (members, steps, channels, rows)."""
    if isinstance(weights, SymbolSequence):
        sums = [Symbol.allocate(weights.tape, values.size(2)) for _ in weights.steps]
        for step_weights, total in zip(weights.steps, sums, strict=True):
            terms = zip(step_weights.chunk(weights.channels, 1), values.steps, strict=True)
            for index, (weight, value) in enumerate(terms):
                total.assign(Kind.PRODUCT, weight, value, accumulates=index > 0)
        return SymbolSequence(sums)
    if min(weights.size(1), values.size(1)) <= MAX_BROADCAST_STEPS:
        return (weights[:, :, :, None] * values[:, None]).sum(2)
    return _multiply_per_row(weights, values)


def _multiply_per_row(left: Tensor, right: Tensor) -> Tensor:
    """(members, i, j, rows) × (members, j, k, rows) → (members, i, k, rows)."""
    left = left.expand(-1, -1, -1, right.shape[3])
    return (left.movedim(3, 1) @ right.movedim(3, 1)).movedim(1, 3)


def _check_channels(x: SymbolicValue, expected: int) -> None:
    if x.channels != expected:
        raise ValueError(f"a layer expects {expected} channels, got {x.channels}")
