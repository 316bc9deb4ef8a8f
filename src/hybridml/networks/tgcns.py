"""TGCN-S, after Kong et al. (2023). A reconstruction from descriptions: see docs/models.md."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import (
    broadcast_parameter,
    compute_attention_scores,
    compute_weighted_sums,
)
from hybridml.networks.graph_layers import GatedTemporalConvolution, create_graph_head
from hybridml.networks.layers import LayerNorm, LinearLayer
from hybridml.networks.members import Members


class TGCNS(Members):
    """One learned graph A for all rows; a layer is H ← LayerNorm(H + ReLU((A + I)/2·H·W))."""

    tag = "TGCNS"
    recordable = True

    def __init__(self, *, members: int, features: int, w: int, channels: int, layers: int) -> None:
        super().__init__()
        self.gtc = GatedTemporalConvolution(members, features, w, channels)
        self.sources = nn.Parameter(torch.randn(members, features, channels, 1))
        self.targets = nn.Parameter(torch.randn(members, features, channels, 1))
        self.mixes = nn.ModuleList(
            LinearLayer(members, channels, channels, "relu") for _ in range(layers)
        )
        self.norms = nn.ModuleList(LayerNorm(members, channels) for _ in range(layers))
        self.head = create_graph_head(members, features, channels)

    def compute_adjacency(self, h: Tensor) -> Tensor:
        """A = softmax(E₁E₂ᵀ/√d): (members, nodes, nodes, 1), to broadcast over the rows of h."""
        embeddings = (broadcast_parameter(e, h) for e in (self.sources, self.targets))
        return compute_attention_scores(*embeddings).softmax(2)

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → (members, rows)."""
        h = self.gtc(windows)
        adjacency = self.compute_adjacency(h)
        for mix, norm in zip(self.mixes, self.norms, strict=True):
            h = norm(h + mix(h.lerp(compute_weighted_sums(adjacency, h), 0.5)))
        return self.head(h).squeeze(1)
