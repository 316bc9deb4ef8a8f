"""RADA, after Chen et al. (2024). A reconstruction from descriptions: see docs/models.md."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import compute_weighted_sums
from hybridml.networks.graph_layers import GatedTemporalConvolution, create_graph_head
from hybridml.networks.layers import LayerNorm, LinearLayer
from hybridml.networks.members import Members


class GatedGraphAttention(nn.Module):
    """M = ELU(α·HW), gated against R = (H + H⁰)/2 to prevent over-smoothing."""

    def __init__(self, members: int, channels: int) -> None:
        super().__init__()
        self.project = LinearLayer(members, channels, channels, bias=False)
        self.scores = LinearLayer(members, channels, 2, bias=False)
        self.gate = LinearLayer(members, 3 * channels, channels, "sigmoid")
        self.norm = LayerNorm(members, channels)

    def forward(self, h: Tensor, initial: Tensor) -> Tensor:
        """H and H⁰, both (members, nodes, channels, rows) → the next H."""
        projected = self.project(h)
        target_scores, source_scores = self.scores(projected).chunk(2, 2)
        scores = target_scores + source_scores.transpose(1, 2)
        alpha = nn.functional.leaky_relu(scores, 0.2).softmax(2)
        message = nn.functional.elu(compute_weighted_sums(alpha, projected))
        residual = h.lerp(initial, 0.5)
        difference = message - residual
        gate = self.gate(torch.cat([message, residual, difference], 2))
        return self.norm(residual.addcmul(gate, difference))


class RADA(Members):
    """A deep stack of gated graph-attention layers."""

    tag = "RADA"
    recordable = True

    def __init__(self, *, members: int, features: int, w: int, channels: int, layers: int) -> None:
        super().__init__()
        self.gtc = GatedTemporalConvolution(members, features, w, channels)
        self.layers = nn.ModuleList(GatedGraphAttention(members, channels) for _ in range(layers))
        self.head = create_graph_head(members, features, channels)

    def embed_nodes(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → the last layer's (members, nodes, channels, rows)."""
        h = initial = self.gtc(windows)
        for layer in self.layers:
            h = layer(h, initial)
        return h

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → (members, rows)."""
        return self.head(self.embed_nodes(windows)).squeeze(1)
