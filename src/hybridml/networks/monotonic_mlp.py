"""The variant of `model=mlp` that is used under `rising` and `falling`."""

import torch
from torch import Tensor, nn

from hybridml.networks.members import Dense, Members
from hybridml.networks.periodic import compute_periodic_embedding


class MonotonicMLP(Members):
    """tanh layers whose every path from a constrained input has weights of one sign.

    The free inputs go through an ordinary hidden layer on their periodic embeddings, which then
    shifts each tanh layer. They change the magnitude of a constrained slope, but not its sign.
    `directions` holds 1 for each rising input, −1 for each falling one, and otherwise 0.
    """

    tag = "MonotonicMLP"
    directions: Tensor

    def __init__(
        self,
        *,
        members: int,
        features: int,
        directions: list[int],
        width: int,
        depth: int,
        waves: int,
        frequency: float,
    ) -> None:
        super().__init__()
        signs = torch.tensor(directions, dtype=torch.float32)[:, None]
        self.register_buffer("directions", signs, persistent=False)
        self.frequencies = nn.Parameter(frequency * torch.randn(members, features, waves, 1))
        self.phases = nn.Parameter(torch.rand(members, features, waves, 1))
        self.free = Dense(members, features * (waves + 1), (width, "identity"))
        self.shifts = Dense(members, width, (depth * width, "identity"))
        self.slopes = nn.ParameterList(
            torch.randn(members, width, fan_in) / fan_in**0.75
            for fan_in in [features, *[width] * (depth - 1)]
        )
        self.output_slopes = nn.Parameter(torch.randn(members, 1, width + features) / width)
        self.output_shift = Dense(members, width + features, (1, "identity"), gain=0.1)

    def forward(self, x: Tensor) -> Tensor:
        """(members, features, rows) → (members, rows)."""
        free, rising = x * (1 - self.directions.abs()), x * self.directions
        embedded = compute_periodic_embedding(free, self.frequencies, self.phases)
        context, h = nn.functional.silu(self.free(embedded)), rising
        shifts = self.shifts(context).chunk(len(self.slopes), 1)
        for shift, slopes in zip(shifts, self.slopes, strict=True):
            h = torch.baddbmm(shift, slopes.abs(), h).tanh()
        shift = self.output_shift(torch.cat([context, free], 1))
        return torch.baddbmm(shift, self.output_slopes.abs(), torch.cat([h, rising], 1)).squeeze(1)
