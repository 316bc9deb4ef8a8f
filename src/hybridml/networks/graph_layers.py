"""The layers that the three graph baselines share. Their nodes are the features."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import apply_linear_per_step
from hybridml.networks.layers import LinearLayer


class GatedTemporalConvolution(nn.Module):
    """GTC: tanh(filter) ⊙ σ(gate) of a causal convolution along each node's window.

    The kernel spans the window, and only the last step is computed, since the head reads no other.
    """

    def __init__(self, members: int, nodes: int, w: int, channels: int) -> None:
        super().__init__()
        taps = torch.randn(members, nodes, 2 * channels, w) / w
        taps[..., -1] *= w  # the current row dominates at initialisation
        self.taps = nn.Parameter(taps)
        self.bias = nn.Parameter(0.5 * torch.randn(members, nodes, 2 * channels, 1))

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, nodes, rows) → (members, nodes, channels, rows)."""
        convolved = apply_linear_per_step(windows.transpose(1, 2), self.taps) + self.bias
        signal, gate = convolved.chunk(2, 2)
        return signal.tanh() * gate.sigmoid()


def create_graph_head(members: int, nodes: int, channels: int) -> nn.Module:
    """(members, nodes, channels, rows) → (members, 1, rows)."""
    return nn.Sequential(
        nn.Flatten(1, 2),
        LinearLayer(members, nodes * channels, 2 * channels),
        nn.SiLU(),
        LinearLayer(members, 2 * channels, 1),
    )
