"""A blend that is robust to one outlying candidate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hybridml.model.capabilities import Capabilities
from hybridml.model.coupling import Coupling
from hybridml.model.domain import Domain
from hybridml.physics.expressions.evaluation import Values


def compute_interquartile_mean(predictions: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of the middle half of the weight: (k, rows) → (rows,).

    The weights are (k, rows) or (k, 1), and sum to 1. The result is continuous, and monotonic
    in each prediction. It compares all pairs instead of sorting, so that it can be exported.
    """
    order = torch.arange(len(predictions), device=predictions.device)
    precedes = (order < order[:, None])[:, :, None]
    current, others = predictions[:, None], predictions[None]
    weight_below = (((others < current) | ((others == current) & precedes)) * weights).sum(1)
    trimmed_weights = (weight_below + weights).clamp(0.25, 0.75) - weight_below.clamp(0.25, 0.75)
    return 2 * (trimmed_weights * predictions).sum(0)


class TrimmedBlend(Coupling, tag="trimmed_blend"):
    """The interquartile mean of the uncorrected mechanism and `correctors`, as one member.

    Only a model that an earlier version saved has `fallback`. Its weights shift linearly to those
    between 50% and 100% of the correlation limit of `domain`.
    """

    correctors: Sequence[Coupling]
    weights: Tensor  # (1 + correctors,): index 0 is the uncorrected mechanism
    constant: Tensor  # the baseline if there is no mechanism, and otherwise 0
    fallback: Tensor | None = None
    domain: Domain | None = None

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities & Capabilities(monotonic=self.domain is None)

    def forward(self, features: Tensor, mechanism: Tensor, values: Values) -> Tensor:
        corrected = [
            corrector(features, mechanism, values).mean(0) for corrector in self.correctors
        ]
        predictions = torch.stack([mechanism + self.constant, *corrected])
        weights = self.weights[:, None]
        if self.domain is not None and self.fallback is not None:
            coordinates = self.domain.to_coordinates(self.domain.stack_inputs(features, values))
            fallback_fraction = (
                2 * self.domain.compute_squared_mahalanobis(coordinates).double() - 1
            ).clamp(0, 1)
            weights = weights + fallback_fraction * (self.fallback[:, None] - weights)
        return compute_interquartile_mean(predictions, weights)[None]
