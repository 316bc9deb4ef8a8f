"""PyTorch's standard layers, with the same initialisation, on the member axis."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import apply_layer_norm, apply_linear


class LinearLayer(nn.Module):
    """`nn.Linear` and an activation: (members, [steps,] fan_in, rows) → (..., fan_out, rows).

    The parameters start uniform within ±`bound`, by default 1/√fan_in.
    """

    def __init__(
        self,
        members: int,
        fan_in: int,
        fan_out: int,
        activation: str = "identity",
        *,
        bias: bool = True,
        bound: float | None = None,
    ) -> None:
        super().__init__()
        limit = bound or fan_in**-0.5

        def create_parameter(column_count: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(members, fan_out, column_count).uniform_(-limit, limit))

        self.activation = activation
        self.weight = create_parameter(fan_in)
        self.bias = create_parameter(1) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias, self.activation)


class LayerNorm(nn.Module):
    """`nn.LayerNorm` over the channels of (members, steps, channels, rows)."""

    def __init__(self, members: int, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, channels, 1))
        self.bias = nn.Parameter(torch.zeros(members, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return apply_layer_norm(x, self.weight, self.bias)
