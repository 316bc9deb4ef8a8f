"""DGDL, after Zhu and Zhao (2023). A reconstruction from descriptions: see docs/models.md."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import compute_attention_scores, compute_weighted_sums
from hybridml.networks.graph_layers import GatedTemporalConvolution, create_graph_head
from hybridml.networks.layers import LinearLayer
from hybridml.networks.members import Members


class DGDL(Members):
    """A graph inferred for each row; P(k) = βG + (1 − β)A·P(k−1), and attention over hops k."""

    tag = "DGDL"
    recordable = True

    def __init__(
        self, *, members: int, features: int, w: int, channels: int, hops: int, beta: float
    ) -> None:
        super().__init__()
        self.hops, self.beta = hops, float(beta)
        self.gtc = GatedTemporalConvolution(members, features, w, channels)
        self.query = LinearLayer(members, channels, channels, bias=False)
        self.key = LinearLayer(members, channels, channels, bias=False)
        self.prior = nn.Parameter(torch.zeros(members, features, features, 1))
        self.hop_score = LinearLayer(members, channels, 1, bias=False)
        self.head = create_graph_head(members, features, channels)

    def compute_adjacency(self, g: Tensor) -> Tensor:
        """A = softmax(GWq(GWk)ᵀ/√d + M): (members, nodes, nodes, rows)."""
        return (compute_attention_scores(self.query(g), self.key(g)) + self.prior).softmax(2)

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → (members, rows)."""
        g = self.gtc(windows)
        adjacency, states = self.compute_adjacency(g), [g]
        for _ in range(self.hops):
            states.append(compute_weighted_sums(adjacency, states[-1]).lerp(g, self.beta))
        scores = torch.cat([self.hop_score(state) for state in states], 2)
        weights = scores.softmax(2).chunk(len(states), 2)
        first, *others = (weight * state for weight, state in zip(weights, states, strict=True))
        return self.head(sum(others, first)).squeeze(1)
