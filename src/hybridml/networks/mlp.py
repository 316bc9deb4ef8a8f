"""A smooth MLP on periodic embeddings: the neural candidate of `model=auto`."""

import torch
from torch import Tensor, nn

from hybridml.networks.members import Dense, Members
from hybridml.networks.monotonic_mlp import MonotonicMLP
from hybridml.networks.periodic import compute_periodic_embedding


class PeriodicMLP(Members):
    """SiLU layers on [x, sin(2π(f·x + φ))] with learned f and φ, beside a linear path.

    The sines let a small network resolve sharp variation in one input. `frequency` is the standard
    deviation of the initial f, in cycles per standard deviation of the input.
    """

    tag = "PeriodicMLP"
    recordable = True
    monotonic_form = MonotonicMLP

    def __init__(
        self, *, members: int, features: int, width: int, depth: int, waves: int, frequency: float
    ) -> None:
        super().__init__()
        self.frequencies = nn.Parameter(frequency * torch.randn(members, features, waves, 1))
        self.phases = nn.Parameter(torch.rand(members, features, waves, 1))
        sizes = [features * (waves + 1)] + [width] * (depth - 1)
        self.hidden = nn.ModuleList(Dense(members, size, (width, "identity")) for size in sizes)
        self.output = Dense(members, width + features, (1, "identity"), gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """(members, features, rows) → (members, rows)."""
        h = compute_periodic_embedding(x, self.frequencies, self.phases)
        for layer in self.hidden:
            h = nn.functional.silu(layer(h))
        return self.output(torch.cat([h, x], 1)).squeeze(1)
