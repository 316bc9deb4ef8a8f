"""The temporal convolutional network of Bai, Kolter and Koltun (2018)."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import apply_linear, normalize_weight, stack_causal_taps
from hybridml.networks.layers import LinearLayer
from hybridml.networks.members import Members


class CausalConvolution(nn.Module):
    """A weight-normalised convolution and a ReLU. Step t reads steps t − kernel + 1 to t."""

    def __init__(self, members: int, fan_in: int, fan_out: int, kernel: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.direction = nn.Parameter(torch.randn(members, fan_out, kernel * fan_in))
        self.length = nn.Parameter(torch.full((members, fan_out, 1), 0.6))
        self.bias = nn.Parameter(torch.zeros(members, fan_out, 1))

    def forward(self, h: Tensor) -> Tensor:
        """(members, steps, fan_in, rows) → (members, steps, fan_out, rows)."""
        weight = normalize_weight(self.direction, self.length, h)
        return apply_linear(stack_causal_taps(h, self.kernel), weight, self.bias, "relu")


class ResidualBlock(nn.Module):
    """Two causal convolutions, each with dropout, and a residual path."""

    def __init__(
        self, members: int, fan_in: int, channels: int, kernel: int, dropout: float
    ) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            CausalConvolution(members, fan_in, channels, kernel),
            nn.Dropout(dropout),
            CausalConvolution(members, channels, channels, kernel),
            nn.Dropout(dropout),
        )
        self.shortcut = (
            nn.Identity() if fan_in == channels else LinearLayer(members, fan_in, channels)
        )

    def forward(self, h: Tensor) -> Tensor:
        """Returns every second step, up to the last."""
        steps = slice((h.size(1) - 1) % 2, None, 2)
        return (self.convolutions(h)[:, steps] + self.shortcut(h[:, steps])).relu()


class TCN(Members):
    """Levels of dilation 1, 2, 4 and so on, read at the last step.

    At dilation d the last step depends only on every d-th step. Dropping the other steps between
    levels gives the same result as dilation, with less computation.
    """

    tag = "TCN"
    recordable = True

    def __init__(
        self,
        *,
        members: int,
        features: int,
        levels: int,
        channels: int,
        kernel: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.levels = nn.ModuleList(
            ResidualBlock(members, channels if level else features, channels, kernel, dropout)
            for level in range(levels)
        )
        self.head = LinearLayer(members, channels, 1)

    def can_be_recorded(self) -> bool:
        return super().can_be_recorded() and not self.dropout

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → (members, rows)."""
        h = windows
        for level in self.levels:
            h = level(h)
        return self.head(h[:, -1]).squeeze(1)
