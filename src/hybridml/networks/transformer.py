"""The Transformer baseline (Vaswani et al. 2017)."""

import torch
from torch import Tensor, nn

from hybridml.kernels.functional import compute_attention_scores, compute_weighted_sums
from hybridml.networks.layers import LayerNorm, LinearLayer
from hybridml.networks.members import Members


class EncoderLayer(nn.Module):
    """Multi-head self-attention and a feed-forward network, each with pre-normalisation."""

    def __init__(self, members: int, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise TypeError(f"width={width} is not a multiple of heads={heads}")
        self.heads = heads
        self.norm = LayerNorm(members, width)
        self.query = LinearLayer(members, width, width)
        self.key_value = LinearLayer(members, width, 2 * width)
        self.merge = LinearLayer(members, width, width)
        self.feed_forward = nn.Sequential(
            LayerNorm(members, width),
            LinearLayer(members, width, 2 * width, "relu"),
            LinearLayer(members, 2 * width, width),
        )

    def forward(self, h: Tensor, query_count: int) -> Tensor:
        """(members, w, width, rows) → the output at the last `query_count` positions."""
        normalized, heads = self.norm(h), self.heads
        queries = self.query(normalized[:, -query_count:]).chunk(heads, 2)
        keys_values = self.key_value(normalized).chunk(2 * heads, 2)
        attended = [
            compute_weighted_sums(compute_attention_scores(query, key).softmax(2), value)
            for query, key, value in zip(
                queries, keys_values[:heads], keys_values[heads:], strict=True
            )
        ]
        h = h[:, -query_count:] + self.merge(torch.cat(attended, 2))
        return h + self.feed_forward(h)


class Transformer(Members):
    """N encoder layers over the window, with learned positions, read at the last position."""

    tag = "Transformer"
    recordable = True

    def __init__(
        self, *, members: int, features: int, w: int, N: int, width: int, heads: int
    ) -> None:
        super().__init__()
        self.embed = LinearLayer(members, features, width)
        self.positions = nn.Parameter(0.1 * torch.randn(members, w, width, 1))
        self.layers = nn.ModuleList(EncoderLayer(members, width, heads) for _ in range(N))
        self.head = LinearLayer(members, width, 1)

    def forward(self, windows: Tensor) -> Tensor:
        """(members, w, features, rows) → (members, rows)."""
        h = self.embed(windows) + self.positions
        for layer in self.layers:
            h = layer(h, query_count=1 if layer is self.layers[-1] else h.size(1))
        return self.head(h[:, 0]).squeeze(1)
